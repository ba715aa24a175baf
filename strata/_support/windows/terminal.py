"""The command line's standard streams. A console takes any text, but pipes and files have a code page."""

import errno
import io
import os
import stat
import sys

assert sys.platform == "win32"

PIPE_ENCODING = "utf-8"


def _is_ours_to_set(stream: io.TextIOWrapper) -> bool:
    return not stream.isatty() and not os.environ.get("PYTHONIOENCODING")


def prepare_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and _is_ours_to_set(stream):
            stream.reconfigure(encoding=PIPE_ENCODING, errors="backslashreplace")


def prepare_input() -> None:
    """A pipe may be in either of the system's two code pages, and Python would take any bytes for one."""
    if isinstance(sys.stdin, io.TextIOWrapper) and _is_ours_to_set(sys.stdin):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict")


def is_closed_pipe(error: OSError) -> bool:
    """The C runtime calls that an invalid argument."""
    if error.errno == errno.EINVAL and error.filename is None and error.winerror is None:
        return stat.S_ISFIFO(os.fstat(1).st_mode)
    return isinstance(error, BrokenPipeError)
