"""The command line's standard streams."""

import io
import sys

PIPE_ENCODING = None  # of what the command line writes to a pipe; here, the locale's


def prepare_output() -> None:
    """Comes before anything is printed."""


def prepare_input() -> None:
    """Comes before anything is read, so that bytes in another encoding are an error."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="strict")


def is_closed_pipe(error: OSError) -> bool:
    """Whether printing failed because its reader has gone, as with `| head`."""
    return isinstance(error, BrokenPipeError)
