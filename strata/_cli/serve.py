"""Answer OpenAI's and Anthropic's protocols over HTTP."""

import importlib.util
import ipaddress
import logging
import math
import re
import socket
import sys
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from functools import partial
from pathlib import Path
from typing import Any

import strata
from strata._cli import common
from strata._serving import MAX_REQUESTS
from strata._support.arguments import check_number
from strata._support.sizes import parse_limit

SHUTDOWN_SECONDS = 5  # for clients to take their last bytes; the requests themselves have ended by then
_SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3600}


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model_arguments(parser)
    add = parser.add_argument_group("serving").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8080, help="0 picks a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help="refuse requests that do not bear it")
    add("--api-key-file", type=Path, metavar="FILE", help="the same, kept out of the process list")
    add("--max-body", default="32MiB", metavar="SIZE", help="the largest request (default: %(default)s)")
    add(
        "--max-requests",
        type=int,
        default=MAX_REQUESTS,
        metavar="N",
        help="the most that may be running or queued (default: %(default)s)",
    )
    add(
        "--allow-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let web pages from here call it, such as http://localhost:3000; may be repeated",
    )
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="without a key, answer to this host name too; may be repeated",
    )
    add(
        "--idle-unload",
        type=duration,
        metavar="TIME",
        help="free the model's memory after this long without a request, such as 90s or 10m",
    )
    add("--access-log", action=BooleanOptionalAction, default=True, help="a line for each request")


def duration(text: str) -> float:
    """In seconds."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smh]?)", text)
    if not found:
        raise ArgumentTypeError(f"should be a time such as 90s, 10m or 1h, not {text!r}")
    return float(found[1]) * _SECONDS_IN[found[2]]


def read_key(arguments: Namespace) -> str | None:
    key: str | None = arguments.api_key
    if arguments.api_key_file:
        if key is not None:
            raise ValueError("give only one of --api-key and --api-key-file")
        key = arguments.api_key_file.read_text("utf-8-sig").strip()
    return key


def app_options(arguments: Namespace, key: str | None) -> dict[str, Any]:
    """They are checked now, since a mistake should not be found after minutes of loading."""
    from strata._serving.access import Access

    hosts = [*arguments.allow_host, arguments.host] if arguments.host else arguments.allow_host
    return {
        "access": Access(key, arguments.allow_origin, hosts),
        "max_body": parse_limit("--max-body", arguments.max_body),
        "max_requests": check_number("--max-requests", arguments.max_requests, int, 1, math.inf),
    }


def main(arguments: Namespace) -> None:
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn", "prometheus_client"))):
        raise strata.StrataError("serving needs more packages: run `pip install 'strata-llm[serve]'`")
    key = read_key(arguments)
    options = app_options(arguments, key)
    if arguments.access_log:
        logging.getLogger("strata.server").setLevel(logging.INFO)
    address = arguments.host, check_number("--port", arguments.port, int, 0, 65535)
    family = socket.AF_INET6 if ":" in arguments.host else socket.AF_INET
    # The port, too, is taken before the model loads.
    with (
        socket.create_server(address, family=family) as listener,
        common.open_model(arguments) as model,
    ):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each token leaves at once
        host, port = listener.getsockname()[:2]
        if key is None and not ipaddress.ip_address(host).is_loopback:
            print(
                "strata: without --api-key, whoever reaches this address can use the model", file=sys.stderr
            )
        shown = f"[{host}]" if ":" in host else host
        run(model, arguments, listener, options, f"http://{shown}:{port}/v1")


def run(
    model: strata.Model, arguments: Namespace, listener: socket.socket, options: dict[str, Any], url: str
) -> None:
    import uvicorn

    from strata._serving.residence import OnDemand, Residence, Resident
    from strata._serving.server import make_app

    residence: Residence = Resident(model)
    if arguments.idle_unload is not None:
        residence = OnDemand(model, partial(common.open_model, arguments), arguments.idle_unload)

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            residence.start()
            print(f"strata: serving {model.name} at {url}", file=sys.stderr, flush=True)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            residence.close()  # ends live requests, which uvicorn would wait for, and saves the prefix cache
            await super().shutdown(sockets)

    config = uvicorn.Config(
        make_app(residence, **options),
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    Server(config).run([listener])
