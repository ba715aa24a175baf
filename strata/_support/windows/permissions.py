"""Access control lists."""

import ctypes
import sys
from contextlib import suppress
from ctypes import byref, wintypes
from functools import cache
from pathlib import Path

from strata._support.windows.api import Handle, advapi32, check, kernel32

assert sys.platform == "win32"

_THIS_PROCESS = -1
_TOKEN_QUERY = 8
_TOKEN_USER = 1
_SDDL_REVISION = 1
_DACL = 4
_LONGEST_DESCRIPTOR = 1 << 17  # twice the longest list


class SecurityAttributes(ctypes.Structure):
    _fields_ = (("size", wintypes.DWORD), ("descriptor", wintypes.LPVOID), ("inherited", wintypes.BOOL))


def _current_user() -> str:
    """Not "the owner": in an elevated shell that is a group, which the same user is otherwise not in."""
    with Handle() as token:
        check(advapi32.OpenProcessToken(Handle(_THIS_PROCESS), _TOKEN_QUERY, byref(token)))
        user = (wintypes.LPVOID * 32)()  # the address of a SID, and room for that
        check(
            advapi32.GetTokenInformation(
                token, _TOKEN_USER, user, ctypes.sizeof(user), byref(wintypes.DWORD())
            )
        )
    text = wintypes.LPWSTR()
    check(advapi32.ConvertSidToStringSidW(wintypes.LPVOID(user[0]), byref(text)))
    name = str(text.value)
    kernel32.LocalFree(text)
    return name


@cache
def private_attributes() -> SecurityAttributes:
    """For the user, the system and administrators, as a user's own folder is. Nothing is inherited."""
    rules = "D:P" + "".join(f"(A;;FA;;;{who})" for who in (_current_user(), "SY", "BA"))
    descriptor = wintypes.LPVOID()
    convert = advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW
    check(convert(rules, _SDDL_REVISION, byref(descriptor), None))
    return SecurityAttributes(ctypes.sizeof(SecurityAttributes), descriptor, False)


def copy_permissions(old: Path, new: Path) -> None:
    descriptor = ctypes.create_string_buffer(_LONGEST_DESCRIPTOR)
    with suppress(OSError):  # there may be no old file, and some file systems have no such lists
        check(
            advapi32.GetFileSecurityW(str(old), _DACL, descriptor, len(descriptor), byref(wintypes.DWORD()))
        )
        check(advapi32.SetFileSecurityW(str(new), _DACL, descriptor))
