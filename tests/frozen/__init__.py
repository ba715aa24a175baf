"""What has been released: the ABI and the public Python names, each as lines of text.

After adding to either, `python -m tests.frozen` rewrites the lists. A line may be added, and a
struct may grow; any other difference breaks someone's code. `v1` holds the headers of ABI 1.0.
"""

import dataclasses
import importlib
import inspect
import pkgutil
import re
import typing
from pathlib import Path

import cffi

import strata
from strata._binding.engine import machine
from strata._binding.native import DIRECTORY, ENGINE_LIBRARY, library_name

HERE = Path(__file__).parent


def abi(headers):
    """Each constant's value, struct's size, field's offset and type, and function's type."""
    text = "".join((Path(headers) / name).read_text() for name in ("strata.h", "strata_backend.h"))
    text = re.sub(r"#ifdef __cplusplus.*?#endif", "", text, flags=re.DOTALL)
    ffi = cffi.FFI()
    ffi.cdef(re.sub(r"^#.*|STRATA_API", "", text, flags=re.MULTILINE))
    engine, backend = (
        ffi.dlopen(str(path))
        for path in (ENGINE_LIBRARY, DIRECTORY / library_name(f"cpu-{machine().cpu_builds[0]}"))
    )
    for name in sorted(dir(engine)):
        value = getattr(backend if name == "strata_backend_open" else engine, name)
        yield f"{name} = {value}" if name.isupper() else f"{name}: {ffi.typeof(value).cname}"
    for name in ffi.list_types()[1]:
        if fields := ffi.typeof(f"struct {name}").fields:
            yield f"sizeof {name} = {ffi.sizeof(f'struct {name}')}"
            yield from (f"{name}.{label} at {field.offset}: {field.type.cname}" for label, field in fields)


def _signature(function):
    """Without annotations, whose spelling depends on the versions of Python and NumPy."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            (options,) = typing.get_args(parameter.annotation)
            names = options.__annotations__
            parameters += [inspect.Parameter(name, parameter.KEYWORD_ONLY, default=...) for name in names]
        else:
            parameters.append(parameter.replace(annotation=parameter.empty))
    text = str(inspect.Signature(parameters)).replace("Ellipsis", "...")
    return "async " * inspect.iscoroutinefunction(function) + text


def _members(path, kind):
    bases = [base.__name__ for base in kind.__mro__[1:-1] if not base.__name__.startswith("_")]
    yield f"{path}: class({', '.join(bases)})"
    members = {}
    for base in reversed(kind.__mro__):
        if base.__module__.partition(".")[0] == "strata":
            members |= dict.fromkeys(inspect.get_annotations(base)) | vars(base)
    generated = {
        "__eq__",
        "__hash__",
        "__repr__",
        "__setattr__",
        "__delattr__",
        "__getstate__",
        "__setstate__",
    }
    generated |= {"__replace__", "__annotate__", "__annotate_func__", "__subclasshook__", "__getnewargs__"}
    if kind in (strata.Session, strata.AsyncSession, strata.Stream):  # only a Model makes them
        del members["__init__"]
    for name, member in sorted(members.items()):
        if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            ours = dataclasses.is_dataclass(kind) or getattr(kind, name).__module__.startswith("strata")
            if re.fullmatch(r"[a-z]\w*|__\w+__", name) and name not in generated and ours:
                yield f"{path}.{name}: {_signature(getattr(kind, name))}"
        elif not name.startswith("_"):
            yield f"{path}.{name}: attribute"


def python_names():
    found = (module.name for module in pkgutil.iter_modules(strata.__path__))
    for name in ["strata", *(f"strata.{name}" for name in found if not name.startswith("_"))]:
        module = importlib.import_module(name)
        yield f"{name}: module"
        for member in sorted(module.__all__):
            path, value = f"{name}.{member}", getattr(module, member)
            if inspect.isclass(value) and value.__module__.startswith("strata"):
                yield from _members(path, value)
            elif inspect.isfunction(value):
                yield f"{path}: {_signature(value)}"
            elif not inspect.ismodule(value):
                yield f"{path}: value"


LISTS = {"abi.txt": lambda: abi(strata.get_include()), "python.txt": python_names}
