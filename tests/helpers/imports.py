"""Shows a DLL another machine, by replacing the functions that it imports. It is LD_PRELOAD's counterpart."""

import ctypes
from contextlib import contextmanager

_WRITABLE = 4


def _slot(library, function):
    """The place in the DLL's import table from which it calls `function`."""
    base = ctypes.CDLL(str(library))._handle

    def word(at):
        return ctypes.c_uint32.from_address(base + at).value

    # The PE header leads to a list of DLLs, each with a table of names and one of addresses.
    entry = word(word(0x3C) + 0x90)
    while names := word(entry):
        offset = 0
        while name := word(names + offset):
            if ctypes.string_at(base + name + 2) == function.encode():
                return ctypes.c_void_p.from_address(base + word(entry + 16) + offset)
            offset += 8
        entry += 20
    raise LookupError(f"{library} does not import {function}")


@contextmanager
def replaced(library, function, address):
    slot = _slot(library, function)
    protect, before = ctypes.WinDLL("kernel32").VirtualProtect, ctypes.c_uint32()
    assert protect(ctypes.byref(slot), ctypes.c_size_t(8), _WRITABLE, ctypes.byref(before))
    original = slot.value
    slot.value = address
    try:
        yield
    finally:
        slot.value = original
