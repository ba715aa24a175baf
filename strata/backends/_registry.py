"""The names of plug-ins: those that are registered, and those that installed packages declare."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from strata._errors import BackendError
from strata.backends._interface import Backend, NativeBackend

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

PlugIn: TypeAlias = Backend | NativeBackend

GROUP = "strata.backends"
BUILT_IN = ("auto", "cpu", "cuda", "hip", "numpy")
_registered: dict[str, PlugIn | Callable[..., PlugIn]] = {}


def register(name: str, backend: PlugIn | Callable[..., PlugIn] | None) -> None:
    """Make `device=name` mean this backend in this process, ahead of any installed one. None undoes that.

    A class or a function is called for each Model: for "name:text" with that text, and else with nothing.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name) or name in BUILT_IN:
        raise ValueError(
            f"a backend's name is letters, digits, '_', '.' and '-', and none of {', '.join(BUILT_IN)}: "
            f"not {name!r}"
        )
    if backend is None:
        _registered.pop(name, None)
    elif isinstance(backend, PlugIn) or callable(backend):
        _registered[name] = backend
    else:
        raise TypeError(
            f"register takes a backend or a function that makes one, not {type(backend).__name__}"
        )


def installed() -> list["EntryPoint"]:
    """Nothing of theirs is imported."""
    from importlib import metadata  # slow to import, and only a plug-in's user needs it

    found: dict[tuple[str, str], EntryPoint] = {}
    for distribution in metadata.distributions():
        try:
            declared = distribution.entry_points.select(group=GROUP)
        except (TypeError, ValueError):  # one package's damaged metadata must not hide the others
            continue
        for entry in declared:
            found.setdefault((entry.name, entry.value), entry)  # a package may be on the path twice
    return sorted(found.values(), key=lambda entry: entry.name)


def _find(name: str, device: str) -> Callable[[], object]:
    if name in _registered:
        return lambda: _registered[name]
    entries = installed()
    matches = [entry for entry in entries if entry.name == name and name not in BUILT_IN]
    if len(matches) > 1:
        owners = " and ".join(entry.value for entry in matches)
        raise BackendError(f"both {owners} are installed as the backend {name!r}: uninstall one")
    if not matches:
        names = dict.fromkeys([*BUILT_IN, *_registered, *(entry.name for entry in entries)])
        raise BackendError(f"there is no backend for the device {device!r}; there are {', '.join(names)}")
    return matches[0].load


def open_plug_in(device: str) -> PlugIn:
    name, *arguments = device.split(":", 1)
    load = _find(name, device)
    try:
        found = load()
        made = found(*arguments) if callable(found) and not isinstance(found, PlugIn) else found
    except (Exception, SystemExit) as error:
        raise BackendError(f"the backend {device!r} failed to load: {error!r}") from error
    if not isinstance(made, PlugIn):
        raise BackendError(
            f"the backend {name!r} is of the type {type(made).__name__}, not a Backend or a NativeBackend"
        )
    if arguments and made is found:
        raise BackendError(f"the backend {name!r} takes nothing after its name")
    return made
