"""Talk with a model. Ctrl-C takes back the turn in progress, and Ctrl-D leaves."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from strata import ContextOverflowError
from strata._cli import common


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model_arguments(parser)
    common.add_sampling_arguments(parser)


def main(arguments: Namespace) -> None:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 - importing it gives `input` line editing

    with common.open_model(arguments) as model, suppress(EOFError):
        session = model.session(system=arguments.system, **common.sampling_options(arguments))
        while True:
            if text := input("> " if sys.stdin.isatty() else "").strip():
                try:
                    common.print_stream(session.stream(text))
                except KeyboardInterrupt:
                    print(file=sys.stderr)
                except ContextOverflowError as error:
                    print(f"strata: {error}", file=sys.stderr)
