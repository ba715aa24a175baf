"""The command line's standard streams. A console takes any text, but pipes and files have a code page."""

import codecs
import errno
import io
import os
import stat
import sys

assert sys.platform == "win32"

PIPE_ENCODING = "utf-8"
_FALLBACK = "strata.code_page"


def _is_ours_to_set(stream: io.TextIOWrapper) -> bool:
    return not stream.isatty() and not os.environ.get("PYTHONIOENCODING")


def prepare_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and _is_ours_to_set(stream):
            stream.reconfigure(encoding=PIPE_ENCODING, errors="backslashreplace")


def _in_code_page(error: UnicodeError) -> tuple[str, int]:
    """A code page's character may take two bytes, and UTF-8 then stumbles on the first."""
    assert isinstance(error, UnicodeDecodeError)
    decoder = codecs.getincrementaldecoder("mbcs")("replace")
    for end in range(error.start, len(error.object)):
        if text := decoder.decode(error.object[end : end + 1]):
            return text, end + 1
    return "\N{REPLACEMENT CHARACTER}", len(error.object)


def prepare_input() -> None:
    """UTF-8, or the UTF-16 that Windows PowerShell writes. What is neither is in the system's code page."""
    stream = sys.stdin
    if not (isinstance(stream, io.TextIOWrapper) and _is_ours_to_set(stream)):
        return
    opening = stream.buffer.peek(2) if isinstance(stream.buffer, io.BufferedReader) else b""
    if opening.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        stream.reconfigure(encoding="utf-16", errors="replace")
    else:
        codecs.register_error(_FALLBACK, _in_code_page)
        stream.reconfigure(encoding="utf-8-sig", errors=_FALLBACK)


def is_closed_pipe(error: OSError) -> bool:
    """The C runtime calls that an invalid argument."""
    if error.errno == errno.EINVAL and error.filename is None and error.winerror is None:
        return stat.S_ISFIFO(os.fstat(1).st_mode)
    return isinstance(error, BrokenPipeError)
