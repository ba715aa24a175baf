"""Download a model, convert it if need be, and print its path."""

from argparse import ArgumentParser, Namespace

from strata._cli import common
from strata._gguf import open_pack
from strata._loading.heads import parse_mtp, with_head
from strata._loading.lookup import resolve


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help='"org/repo", "org/repo:Q4_K_M", or a folder of safetensors')
    common.add_mtp_argument(parser.add_argument)


def main(arguments: Namespace) -> None:
    head = parse_mtp(arguments.mtp)
    with common.progress_bars() as progress:
        path = resolve(arguments.model, progress)
        with_head(open_pack(path), head, progress)
    print(path)
