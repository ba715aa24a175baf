"""List the models that strata has downloaded or converted."""

from argparse import ArgumentParser, Namespace

from strata._loading.inventory import entries
from strata._support.sizes import show_bytes


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--paths", action="store_true", help="show each one's first file too")


def main(arguments: Namespace) -> None:
    found = entries()
    width = max((len(entry.name) for entry in found), default=0)
    for entry in found:
        path = f"  {entry.files[0]}" if arguments.paths else ""
        print(f"{entry.name:<{width}}  {show_bytes(entry.size):>10}  {entry.kind}{path}")
