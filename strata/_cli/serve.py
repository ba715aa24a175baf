"""Answer the OpenAI protocol over HTTP."""

import importlib.util
import ipaddress
import socket
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import strata
from strata._cli import common
from strata._support.arguments import check_number
from strata._support.sizes import parse_bytes
from strata.openai import app


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model_arguments(parser)
    add = parser.add_argument_group("serving").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8080, help="0 picks a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help="refuse requests that do not bear it")
    add("--api-key-file", type=Path, metavar="FILE", help="the same, kept out of the process list")
    add("--max-body", default="32MiB", metavar="SIZE", help="the largest request (default: %(default)s)")


def read_key(arguments: Namespace) -> str | None:
    key: str | None = arguments.api_key
    if arguments.api_key_file:
        if key is not None:
            raise ValueError("give only one of --api-key and --api-key-file")
        key = arguments.api_key_file.read_text().strip()
    if key == "":
        raise ValueError("the API key is empty")
    return key


def main(arguments: Namespace) -> None:
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise strata.StrataError("serving needs starlette and uvicorn: run `pip install 'strata-llm[serve]'`")
    key, max_body = read_key(arguments), parse_bytes("--max-body", arguments.max_body, 0)
    address = arguments.host, check_number("--port", arguments.port, int, 0, 65535)
    family = socket.AF_INET6 if ":" in arguments.host else socket.AF_INET
    # The port comes first: a taken one should not be found after minutes of loading.
    with socket.create_server(address, family=family) as listener, common.open_model(arguments) as model:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each token leaves at once
        host, port = listener.getsockname()[:2]
        if key is None and not ipaddress.ip_address(host).is_loopback:
            print(
                "strata: without --api-key, whoever reaches this address can use the model", file=sys.stderr
            )
        run(model, listener, key, max_body, f"http://{f'[{host}]' if ':' in host else host}:{port}/v1")


def run(model: strata.Model, listener: socket.socket, key: str | None, max_body: int, url: str) -> None:
    import uvicorn

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            print(f"strata: serving {model.name} at {url}", file=sys.stderr, flush=True)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            model.close()  # ends live requests, which uvicorn would wait for, and saves the prefix cache
            await super().shutdown(sockets)

    application = app(model, api_key=key, max_body=max_body)
    Server(uvicorn.Config(application, log_config=None, timeout_graceful_shutdown=5)).run([listener])
