"""Helps to choose among the files of a repository."""

from strata._binding.engine import machine
from strata._devices.discovery import gpus
from strata._errors import ModelFileError
from strata._gguf.pack import shard_names
from strata._hub.names import HubName, shortest_variant
from strata._hub.repository import Repository
from strata._loading.planning import USABLE_RAM
from strata._support.sizes import show_bytes

_WEIGHTS_SHARE = 0.85  # of a GPU; the rest is for buffers and a useful context


def unclear_name(name: HubName, repository: Repository, matches: list[str], all: list[str]) -> ModelFileError:
    """Lists the `matches`, or else `all` the models, the smallest first."""
    problem = "several files match" if matches else f"no file matches {(name.variant or '').lstrip('/')!r}"
    if not all:
        return repository.error(problem)
    sizes = {model: _size(repository, model) for model in matches or all}
    variants = {model: shortest_variant(model, all) for model in sizes}
    width = max(map(len, variants.values()))
    memory = max((gpu.info.available for gpu in gpus() if not gpu.info.integrated), default=0)
    on_gpu = _WEIGHTS_SHARE * memory
    in_memory = on_gpu + USABLE_RAM * machine().memory
    lines = [f'{problem}; name one as "{name.with_variant("VARIANT")}":']
    for model in sorted(sizes, key=sizes.__getitem__):
        size = sizes[model]
        mark = "fits on the GPU" if size <= on_gpu else "fits in memory" if size <= in_memory else ""
        lines.append(f"  {variants[model]:<{width}}  {show_bytes(size):>10}  {mark}".rstrip())
    return repository.error("\n".join(lines))


def _size(repository: Repository, model: str) -> int:
    return sum(repository.size(name) for name in shard_names(model) if name in repository.files)
