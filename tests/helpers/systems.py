"""Where tests must differ between Linux and Windows."""

import ctypes
import os
import shutil
import signal
import sys
from contextlib import contextmanager, suppress

import pytest

WINDOWS = sys.platform == "win32"
WINE = WINDOWS and hasattr(ctypes.WinDLL("ntdll"), "wine_get_version")
KILL = signal.SIGTERM if WINDOWS else signal.SIGKILL  # on Windows, os.kill ends a process at once with any

windows_only = pytest.mark.skipif(not WINDOWS, reason="it is about Windows")


def linux_only(reason):
    return pytest.mark.skipif(WINDOWS, reason=reason)


def not_under_wine(reason):
    return pytest.mark.skipif(WINE, reason=f"under Wine, {reason}")


TRIO = pytest.param("trio", marks=not_under_wine("trio cannot start, for want of a socket option"))


def is_running(process_id):
    if not WINDOWS:
        return os.path.exists(f"/proc/{process_id}")
    import _winapi

    try:
        process = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, process_id)
    except OSError:
        return False
    outcome = _winapi.WaitForSingleObject(process, 0)
    _winapi.CloseHandle(process)
    return outcome == _winapi.WAIT_TIMEOUT


def _links(link, target):
    with suppress(OSError):
        link.symlink_to(target)
    return link.is_symlink()


def symlink(link, target):
    if not _links(link, target):
        pytest.skip("there are no symbolic links: Wine lacks them, and on Windows they take a privilege")


def link_or_copy(link, target):
    if not _links(link, target):
        shutil.copyfile(target, link)


def make_pipe(path):
    if WINDOWS:
        pytest.skip("Windows has no pipes among its files")
    os.mkfifo(path)


@contextmanager
def disk_full_after(size):
    """A limit on the size of files cuts a write short just as a full disk does."""
    if WINDOWS:
        pytest.skip("Windows has no limit on the size of a process's files")
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
