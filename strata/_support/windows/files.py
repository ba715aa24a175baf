"""Opening, locking and replacing files. One that Python itself opens cannot be renamed or removed."""

import ctypes
import glob
import msvcrt
import os
import secrets
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, wintypes
from pathlib import Path
from typing import BinaryIO, cast

from strata._support.windows.api import Handle, check, kernel32
from strata._support.windows.permissions import copy_permissions as copy_permissions
from strata._support.windows.permissions import private_attributes

assert sys.platform == "win32"

LIBRARY_SUFFIX = ".dll"
LOCKING_MODE = "rb"  # a model that anyone has open for writing cannot be loaded

_READ, _WRITE, _DELETE = 0x80000000, 0x40000000, 0x10000
_SHARE_ALL = 7
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_DELETE_ON_CLOSE, _OPEN_LINK_ITSELF = 0x04000000, 0x00200000
_MODES = {
    "rb": (_READ, _OPEN_EXISTING),
    "xb": (_WRITE, _CREATE_NEW),
    "a+b": (_READ | _WRITE, _OPEN_ALWAYS),
}
_FAIL_AT_ONCE, _EXCLUSIVE = 1, 2
_LOCK_VIOLATION, _END_OF_FILE = 33, 38
_RENAME, _RENAME_WITH_FLAGS = 3, 22
_REPLACE, _LIKE_POSIX = 1, 2
_SET_SPARSE = 0x900C4

# A lock here keeps others from reading and writing its bytes, so ours is on one that no file has.
_LOCKED_BYTE = 1 << 62
_PATIENCE = 2  # seconds; virus scanners and indexers hold new files for a moment
_POLL_SECONDS = 0.05


class _Overlapped(ctypes.Structure):
    _fields_ = (("status", ctypes.c_size_t * 2), ("offset", ctypes.c_uint64), ("event", wintypes.HANDLE))


def _create(path: Path, access: int, disposition: int, flags: int = 0, *, private: bool = False) -> Handle:
    security = byref(private_attributes()) if private else None
    arguments = wintypes.DWORD(access), _SHARE_ALL, security, disposition, flags, None
    return Handle(check(kernel32.CreateFileW(str(path), *arguments), path))


def _handle_of(file: BinaryIO) -> Handle:
    return Handle(msvcrt.get_osfhandle(file.fileno()))


def open_shared(path: Path, mode: str = "rb", *, private: bool = False, buffering: int = -1) -> BinaryIO:
    def opener(name: str, flags: int) -> int:
        if "\0" in name:  # Windows would take the name to end there
            raise ValueError("embedded null byte")
        handle = _create(path, *_MODES[mode], private=private)
        return msvcrt.open_osfhandle(handle.value or 0, flags & os.O_APPEND | os.O_NOINHERIT)

    return cast(BinaryIO, open(path, mode, buffering, opener=opener))


def read_at(file: BinaryIO, start: int, size: int) -> bytes:
    data, count = ctypes.create_string_buffer(size), wintypes.DWORD()
    done = kernel32.ReadFile(_handle_of(file), data, size, byref(count), byref(_Overlapped(offset=start)))
    check(done or ctypes.get_last_error() == _END_OF_FILE, file.name)
    return data.raw[: count.value]


def lock(file: BinaryIO, *, wait: bool) -> bool:
    """It polls, since Ctrl-C does not end a wait for a lock."""
    place = _Overlapped(offset=_LOCKED_BYTE)
    while not kernel32.LockFileEx(_handle_of(file), _EXCLUSIVE | _FAIL_AT_ONCE, 0, 1, 0, byref(place)):
        check(ctypes.get_last_error() == _LOCK_VIOLATION, file.name)
        if not wait:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _rename(path: Path, target: Path, kind: int = _RENAME, flags: int = 0) -> None:
    name = os.path.abspath(target).encode("utf-16-le", "surrogatepass")
    request = struct.pack("IPI", flags, 0, len(name)) + name + bytes(4)
    with _create(path, _DELETE, _OPEN_EXISTING, _OPEN_LINK_ITSELF) as handle:
        check(kernel32.SetFileInformationByHandle(handle, kind, request, len(request)), target)


def _move_aside(path: Path, suffix: str) -> Path:
    """On some file systems, a deleted file keeps its name for as long as it is open."""
    aside = path.with_name(f"{path.name}.{secrets.token_hex(4)}{suffix}")
    _rename(path, aside)
    return aside


def _delete(path: Path) -> None:
    """Unlike `unlink`, this works on a file that is mapped."""
    with _create(path, _DELETE, _OPEN_EXISTING, _DELETE_ON_CLOSE | _OPEN_LINK_ITSELF):
        pass


def _patiently(action: Callable[[], object], path: Path) -> None:
    deadline = time.perf_counter() + _PATIENCE
    while True:
        try:
            action()
            return
        except PermissionError as error:
            if time.perf_counter() > deadline:
                cause = "It is read-only, or another program has it open"
                raise PermissionError(error.errno, cause, str(path)) from error
        time.sleep(_POLL_SECONDS)


def _replace(new: Path, target: Path) -> None:
    try:
        new.replace(target)
        return
    except PermissionError:  # it is open, if only by us
        if not os.access(target, os.W_OK):
            raise
    with suppress(OSError):  # NTFS can still do it in one step
        return _rename(new, target, _RENAME_WITH_FLAGS, _REPLACE | _LIKE_POSIX)
    aside = _move_aside(target, ".replaced")
    try:
        new.replace(target)
    except BaseException:
        recover(new, target)
        raise
    with suppress(OSError):
        _delete(aside)


def replace(new: Path, target: Path) -> None:
    _patiently(lambda: _replace(new, target), target)


def recover(new: Path, target: Path) -> None:
    if new.exists() and not target.exists():
        for aside in target.parent.glob(f"{glob.escape(target.name)}.*.replaced"):
            with suppress(OSError):
                _rename(aside, target)


def _remove(path: Path) -> None:
    aside = _move_aside(path, ".removed")
    try:
        _delete(aside)
    except OSError:
        _rename(aside, path)
        raise


def remove(path: Path) -> None:
    with suppress(FileNotFoundError):
        _patiently(lambda: _remove(path), path)


def extend_with_hole(path: Path, size: int) -> None:
    """Python's `truncate` would write every zero."""
    with _create(path, _READ | _WRITE, _OPEN_EXISTING) as handle:
        # Where a file cannot be sparse, the room is taken, but still not written.
        kernel32.DeviceIoControl(handle, _SET_SPARSE, None, 0, None, 0, byref(wintypes.DWORD()), None)
        check(kernel32.SetFilePointerEx(handle, ctypes.c_int64(size), None, os.SEEK_SET), path)
        check(kernel32.SetEndOfFile(handle), path)


def read_whole(file: BinaryIO, size: int) -> bytes:
    """Not mapped, since a failing disk would then end the process."""
    file.seek(0)
    return file.read(size)
