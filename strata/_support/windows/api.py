"""The functions of Windows that Python does not wrap."""

import ctypes
import sys
from ctypes import wintypes
from typing import Any

assert sys.platform == "win32"

# Our own instances, so that the types given here reach no other library.
kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)
for _function in (kernel32.CreateFileW, kernel32.CreateJobObjectW, kernel32.OpenProcess, kernel32.OpenThread):
    _function.restype = wintypes.HANDLE

_FAILED = (0, None, wintypes.HANDLE(-1).value)


def check(result: Any, path: object = None) -> Any:
    """Raises the `OSError` for a call that has just returned its sign of failure."""
    if result in _FAILED:
        code = ctypes.get_last_error()
        raise OSError(None, ctypes.FormatError(code).strip(), path and str(path), code)
    return result


class Handle(wintypes.HANDLE):
    """ctypes would pass a bare number as 32 bits. A `with` block closes it."""

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        kernel32.CloseHandle(self)
