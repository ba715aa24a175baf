"""The `strata` command: a thin client of the library."""

import argparse
import importlib
import logging
import sys
from collections.abc import Sequence

from strata import StrataError
from strata._cli.machine_report import version
from strata._support.host import terminal
from strata._support.system import discard_stdout

COMMANDS = ("run", "chat", "batch", "serve", "pull", "list", "rm", "plan", "convert", "bench", "doctor")
# The statuses that a shell reports for SIGINT and SIGPIPE.
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def main(argv: Sequence[str] | None = None) -> int:
    terminal.prepare_output()
    parser = argparse.ArgumentParser(
        prog="strata", description="Run large mixture-of-experts language models."
    )
    parser.add_argument("--version", action="version", version=version("strata-llm"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    arguments = parser.parse_args(argv)
    logging.basicConfig(format="strata: %(message)s")
    try:
        return int(arguments.main(arguments) or 0)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (StrataError, ValueError, OSError) as error:
        if isinstance(error, OSError) and terminal.is_closed_pipe(error):
            discard_stdout()
            return _PIPE_CLOSED
        print(f"strata: {error}", file=sys.stderr)
        return 1
