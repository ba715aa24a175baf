"""Runs an untrusted Jinja template on minijinja, in the dialect that transformers defines.

minijinja lets a template call the methods of any Python object, free of fuel, and mistakes a dict's
methods for keys. So no container crosses over: the variables are written as Jinja literals, into a
preamble that then includes the template.
"""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from strata._errors import TemplateError
from strata._text.guard import GUARD

_REWRITES = (
    # A generation block only marks text for training.
    (r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2"),
    # A value passed to Python loses the difference between 2.0 and 2. As JSON text it keeps it.
    (r"\|\s*tojson\b", "|tojson|restyle_json"),
    (r"""\bmap\(\s*['"]tojson['"]""", "map('tojson')|map('restyle_json'"),
)
_EXCERPT = re.compile(r"\n-+ <string> -+\n.*", re.DOTALL)  # of the preamble, so of the whole conversation


def render(source: str, variables: Mapping[str, Any]) -> str:
    """`variables` maps identifiers to plain JSON data, and includes `messages`."""
    import minijinja

    for pattern, replacement in _REWRITES:
        source = re.sub(pattern, replacement, source)
    preamble = "".join(f"{{% set {name} = {_literal(value)} %}}" for name, value in variables.items())
    environment = minijinja.Environment(
        templates={"template": source},
        fuel=_fuel(len(variables["messages"]), len(preamble)),
        debug=False,
        trim_blocks=True,
        lstrip_blocks=True,
        filters={"restyle_json": _restyle_json},
        tests={"iterable": _has_length, "sequence": _has_length},
        globals={"raise_exception": _raise_exception, "strftime_now": _strftime_now},
    )
    try:
        return environment.render_str(preamble + "{% include 'template' %}")
    except TemplateError:
        raise
    except Exception as error:  # minijinja's own, or whatever the template made one of our functions raise
        reason = _EXCERPT.sub("", str(error)).replace(GUARD, "")
        raise TemplateError(f"the chat template failed: {reason}") from None


def _fuel(messages: int, characters: int) -> int:
    """A unit buys an instruction or a few bytes of a new string. Some templates copy all so far each turn."""
    return 1_000_000 + 10_000 * messages + characters * (2 + messages // 10)


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_literal(key)}:{_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _has_length(value: Any) -> bool:
    """minijinja's own tests count None as iterable, and neither strings nor dicts as sequences."""
    return isinstance(value, str | list | tuple | dict)


def _restyle_json(
    text: str, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    if isinstance(indent, int | str) and (indent if isinstance(indent, int) else len(indent)) > 64:
        raise ValueError("the indent of tojson is too wide")
    text = json.dumps(
        json.loads(text), ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return text.replace(json.dumps(GUARD)[1:-1], GUARD) if ensure_ascii else text


def _raise_exception(message: Any) -> NoReturn:
    raise TemplateError(f"the chat template refused the messages: {str(message).replace(GUARD, '')}")


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
