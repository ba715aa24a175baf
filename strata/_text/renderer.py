"""Runs an untrusted Jinja template on minijinja, in the dialect that transformers defines.

minijinja lets a template call the methods of any Python object, free of fuel, and mistakes a dict's
methods for keys. So no container crosses over: the variables are written as Jinja literals, into a
preamble that then includes the template.

`sandbox.py` runs this file as a script, so it imports nothing of strata.
"""

import json
import re
import resource
import signal
import socket
import sys
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

_SPARE_BYTES, _BYTES_PER_BYTE = 256 << 20, 200  # the memory for any request, and for each byte of it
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


def answer(request: Mapping[str, Any]) -> dict[str, str]:
    """The rendered `text`, or an `error`."""
    import minijinja

    source, variables, guard = request["source"], request["variables"], request["guard"]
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
        globals={"raise_exception": _raise_exception, "strftime_now": lambda pattern: now.strftime(pattern)},
    )
    try:
        return {"text": environment.render_str(preamble + "{% include 'template' %}")}
    except _RefusedError as error:
        reason = f"refused the messages: {error}"
    except Exception as error:  # minijinja's own, or whatever the template made one of our functions raise
        reason = f"failed: {_EXCERPT.sub('', str(error))}"
    return {"error": f"the chat template {reason.replace(guard, '')}"}


def cpu_seconds(messages: int, characters: int) -> float:
    """Several times what it takes to burn all the fuel."""
    return 0.5 + _fuel(messages, characters) / 2e6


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
    guard: str,
    text: str,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    if isinstance(indent, int | str) and (indent if isinstance(indent, int) else len(indent)) > 64:
        raise ValueError("the indent of tojson is too wide")
    text = json.dumps(
        json.loads(text), ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return text.replace(json.dumps(guard)[1:-1], guard) if ensure_ascii else text


def _raise_exception(message: Any) -> NoReturn:
    raise _RefusedError(message)


def send(channel: socket.socket, data: bytes) -> None:
    channel.sendall(len(data).to_bytes(8) + data, socket.MSG_NOSIGNAL)


def receive(channel: socket.socket) -> bytearray:
    def exactly(size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := channel.recv_into(rest)):
                raise ConnectionError("the other process has ended")
            rest = rest[count:]
        return data

    return exactly(int.from_bytes(exactly(8)))


def _serve(channel: socket.socket) -> None:
    """Ends when the parent does, or when a template passes a limit."""
    import minijinja  # noqa: F401

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with open("/proc/self/statm") as sizes:
        base = int(sizes.read().split()[0]) * resource.getpagesize() + _SPARE_BYTES
    inherited = resource.getrlimit(resource.RLIMIT_AS)
    send(channel, b"")
    while True:
        encoded = receive(channel)
        request = json.loads(encoded)
        limit = base + _BYTES_PER_BYTE * len(encoded)
        if inherited[0] == resource.RLIM_INFINITY or limit < inherited[0]:
            resource.setrlimit(resource.RLIMIT_AS, (limit, inherited[1]))
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds(len(request["variables"]["messages"]), len(encoded)))
        result = json.dumps(answer(request), ensure_ascii=False).encode(errors="surrogatepass")
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, inherited)
        send(channel, result)


if __name__ == "__main__":
    sys.path.append(sys.argv[1])
    _serve(socket.socket(fileno=0))
