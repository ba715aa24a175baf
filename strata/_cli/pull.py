"""Download a model, convert it if need be, and print its path."""

from argparse import ArgumentParser, Namespace

from strata._cli import common
from strata._gguf import open_pack
from strata._loading.heads import parse_mtp, with_head
from strata._loading.lookup import resolve
from strata._loading.towers import find_tower, parse_vision


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help='"org/repo", "org/repo:Q4_K_M", or a folder of safetensors')
    common.add_sidecar_arguments(parser.add_argument)


def main(arguments: Namespace) -> None:
    head = parse_mtp(arguments.mtp)
    tower = parse_vision(arguments.vision)
    with common.progress_bars() as progress:
        path = resolve(arguments.model, progress)
        find_tower(with_head(open_pack(path), head, progress), arguments.model, tower, progress)
    print(path)
