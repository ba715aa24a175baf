"""What `strata doctor` says of a model's MTP head."""

from strata._cli.common import progress_bars
from strata._gguf import open_pack
from strata._loading.head_lookup import head_advice
from strata._loading.heads import parse_mtp, with_head
from strata._loading.lookup import resolve
from strata.architectures import _describe


def head_report(source: str, mtp: str | None) -> str:
    with progress_bars() as progress:
        pack = with_head(open_pack(resolve(source, progress)), parse_mtp(mtp), progress)
    _describe(pack, "int8")  # refuses a file that could not be run
    if pack.head:
        return f"{pack.paths[0]}: its MTP head is in {pack.head['nextn.eh_proj.weight'].path}"
    return f"{pack.paths[0]}: no MTP head; {head_advice(pack.metadata['general.architecture'])}"
