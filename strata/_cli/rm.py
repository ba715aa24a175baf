"""Delete models that strata has downloaded or converted."""

from argparse import ArgumentParser, Namespace

from strata._loading.inventory import matching_entries, remove


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="+",
        metavar="model",
        help='a name from `strata list`; "org/repo" for all of a repository; a folder for its conversion',
    )


def main(arguments: Namespace) -> None:
    doomed = list(dict.fromkeys(entry for name in arguments.models for entry in matching_entries(name)))
    remove(doomed)
    for entry in doomed:
        print(f"deleted {entry.name} ({entry.kind})")
