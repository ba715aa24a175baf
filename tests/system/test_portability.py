"""What belongs to one system stays in that system's folders. mypy, in .ci/run, looks for POSIX's calls."""

import ast
import re

from helpers import ROOT

SYSTEMS = {"linux", "windows"}


def shared_sources(folder, *suffixes):
    paths = (path for path in (ROOT / folder).rglob("*") if path.suffix in suffixes)
    return {
        path.relative_to(ROOT): path.read_text("utf-8")
        for path in paths
        if SYSTEMS.isdisjoint(path.relative_to(ROOT).parts)
    }


def test_the_engine_includes_no_system_s_header():
    allowed = r"\w+|stdint\.h|(immintrin|arm_neon|cpuid|cuda_\w+|hip/\w+)\.h|sys/auxv\.h"  # the last, on Arm
    sources = shared_sources("libstrata", ".h", ".cpp", ".cu")
    headers = {
        (path, name) for path, text in sources.items() for name in re.findall(r"#include <(.*)>", text)
    }
    assert len(headers) > 100
    assert [each for each in headers if not re.fullmatch(allowed, each[1])] == []


def test_no_type_has_a_size_that_differs_between_the_systems():
    """On Windows, kernels that were compiled for Linux take their arguments from code that was not."""
    differing = re.compile(r"(?<!long )\blong\b(?! long)|\bwchar_t\b|\b(0x[\da-f]+|\d+)u?l\b", re.IGNORECASE)
    ignored = re.compile(r'//.*|/\*[\s\S]*?\*/|"(\\.|[^"\\\n])*"')
    sources = shared_sources("libstrata", ".h", ".cpp", ".cu")
    assert [path for path, text in sources.items() if differing.search(ignored.sub("", text))] == []


def is_in_the_locale_s_encoding(call):
    name = call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")
    if any(keyword.arg == "encoding" for keyword in call.keywords):
        return False
    if name == "open":
        modes = [each.value for each in call.args if isinstance(each, ast.Constant)]
        return any(re.fullmatch(r"[rwxa]\+?", str(mode)) for mode in modes)
    return len(call.args) == {"read_text": 0, "write_text": 1}.get(name)


def test_python_names_its_encodings_and_none_of_linux_s_files():
    found = []
    for path, text in shared_sources("strata", ".py").items():
        for node in ast.walk(ast.parse(text)):
            is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
            if (is_text and re.search(r"^/(proc|sys|dev|tmp)\b|\.so$", node.value)) or (
                isinstance(node, ast.Call) and is_in_the_locale_s_encoding(node)
            ):
                found.append(f"{path}:{node.lineno}")
    assert found == []
