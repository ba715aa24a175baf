"""Runs an untrusted Jinja template on minijinja, in the dialect that transformers defines.

minijinja lets a template call the methods of any Python object, free of fuel, and mistakes a dict's
methods for keys. So no container crosses over: the variables are written as Jinja literals, into a
preamble that then includes the template.

This file runs in a child process, which starts quickly because it imports nothing of strata.
"""

import json
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, NoReturn

_WIDEST_INDENT = 64  # far beyond any template's; the spaces are written by Python, where they cost no fuel
_BASE_FUEL = 1_000_000  # far more than a real template burns on a short chat
_FUEL_PER_MESSAGE = 10_000
_LEAST_SECONDS = 0.5  # for parsing, which burns no fuel
_FUEL_PER_SECOND = 2e6  # a fraction of the real rate, so that the fuel runs out before the time
_REWRITES = (
    # A generation block only marks text for training.
    (r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2"),
    # A value passed to Python loses the difference between 2.0 and 2. As JSON text it keeps it.
    (r"\|\s*tojson\b", "|tojson|restyle_json"),
    (r"""\bmap\(\s*['"]tojson['"]""", "map('tojson')|map('restyle_json'"),
)
_EXCERPT = re.compile(r"\n-+ <string> -+\n.*", re.DOTALL)  # of the preamble, so of the whole conversation


class _RefusedError(Exception):
    """The template called `raise_exception`."""


def handle(request: bytes | bytearray) -> Iterator[bytes]:
    answer = _answer(json.loads(request))
    yield json.dumps(answer, ensure_ascii=False).encode(errors="surrogatepass")


def _answer(request: Mapping[str, Any]) -> dict[str, str]:
    """The rendered `text`, or an `error`."""
    import minijinja

    source = request["source"]
    variables = request["variables"]
    guard = request["guard"]
    for pattern, replacement in _REWRITES:
        source = re.sub(pattern, replacement, source)
    preamble = "".join(f"{{% set {name} = {_literal(value)} %}}" for name, value in variables.items())
    now = datetime.fromisoformat(request["now"])
    environment = minijinja.Environment(
        templates={"template": source},
        fuel=_fuel(len(variables["messages"]), len(preamble)),
        debug=False,
        trim_blocks=True,
        lstrip_blocks=True,
        filters={"restyle_json": lambda *given, **style: _restyle_json(guard, *given, **style)},
        tests={"iterable": _has_length, "sequence": _has_length},
        globals={
            "raise_exception": _raise_exception,
            "strftime_now": lambda pattern: _strftime(now, pattern),
        },
    )
    try:
        return {"text": environment.render_str(preamble + "{% include 'template' %}")}
    except _RefusedError as error:
        reason = f"refused the messages: {error}"
    except Exception as error:  # minijinja's own, or whatever the template made one of our functions raise
        reason = f"failed: {_EXCERPT.sub('', str(error))}"
    return {"error": f"the chat template {reason.replace(guard, '')}"}


def cpu_seconds(messages: int, characters: int) -> float:
    return _LEAST_SECONDS + _fuel(messages, characters) / _FUEL_PER_SECOND


def _fuel(messages: int, characters: int) -> int:
    """A unit buys an instruction or a few bytes of a new string. Some templates copy all so far each turn."""
    fuel_per_character = 2 + messages // 10
    return _BASE_FUEL + _FUEL_PER_MESSAGE * messages + fuel_per_character * characters


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_literal(key)}:{_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _strftime(now: datetime, pattern: str) -> str:
    """Windows lacks the flag that drops padding, as in %-d."""

    def unpadded(field: re.Match[str]) -> str:
        return now.strftime(f"%{field[1]}").lstrip("0 ") or "0" if field[1] else field[0]

    return now.strftime(re.sub(r"%%|%-([a-zA-Z])", unpadded, pattern))


def _has_length(value: Any) -> bool:
    """minijinja's own tests count None as iterable, and neither strings nor dicts as sequences."""
    return isinstance(value, str | list | tuple | dict)


def _restyle_json(
    guard: str,
    text: str,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    width = len(indent) if isinstance(indent, str) else indent
    if isinstance(width, int) and width > _WIDEST_INDENT:
        raise ValueError("the indent of tojson is too wide")
    text = json.dumps(
        json.loads(text), ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return text.replace(json.dumps(guard)[1:-1], guard) if ensure_ascii else text


def _raise_exception(message: Any) -> NoReturn:
    raise _RefusedError(message)
