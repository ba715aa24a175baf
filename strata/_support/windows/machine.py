"""What reports say of the machine, from the registry."""

import platform
import sys
import winreg
from contextlib import suppress

assert sys.platform == "win32"

_FIRST_EXCEPTION = 0x80000000


def setting(key: str, name: str) -> object:
    """Under HKEY_LOCAL_MACHINE. None if it is absent."""
    with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, key) as opened:
        return winreg.QueryValueEx(opened, name)[0]
    return None


def processor_name() -> str:
    name = setting(r"HARDWARE\DESCRIPTION\System\CentralProcessor\0", "ProcessorNameString")
    return str(name or platform.machine()).strip()


def advice() -> list[str]:
    if setting(r"SYSTEM\CurrentControlSet\Control\FileSystem", "LongPathsEnabled"):
        return []
    return ["Paths are limited to 259 characters, until Windows' setting LongPathsEnabled is on"]


def describe_ending(status: int) -> str:
    return f"exception {status:#X}".replace("0X", "0x") if status >= _FIRST_EXCEPTION else f"status {status}"
