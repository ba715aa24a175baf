"""Who may use the server.

A browser lets any page send requests to the machine that it runs on, and names the page in `Origin`. A page
can also point its own host name at this machine (DNS rebinding), and then that name shows in `Host`.
"""

import hmac
import ipaddress
import re
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.types import Scope

from strata._serving.errors import ApiError

_ANY = "*"
_HOST = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d+)?")
_ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://{_HOST.pattern}")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")  # which browsers leave out


class Access:
    """With a key, the key alone decides: a page that knows it was given it."""

    def __init__(self, api_key: str | None, origins: Iterable[str], hosts: Iterable[str] | None) -> None:
        if api_key is not None and not api_key.strip():
            raise ValueError("the API key is empty")
        if isinstance(origins, str) or isinstance(hosts, str):
            raise TypeError("allow_origins and allow_hosts should be lists, not strings")
        self._key = api_key
        self.origins = [_allowed_origin(origin) for origin in origins]
        self._hosts = None if hosts is None else {_allowed_host(host) for host in hosts}

    def check(self, scope: Scope, path: str) -> None:
        headers = Headers(scope=scope)
        if self._key is None:
            self._check_host(scope, headers)
            self._check_origin(scope, headers)
        elif path != "/health" and not _bears(self._key, headers):
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")

    def _check_host(self, scope: Scope, headers: Headers) -> None:
        listener = _address((scope.get("server") or [""])[0])
        is_private = listener is not None and listener.is_loopback
        if self._hosts is None and (_is_mounted(scope) or not is_private):
            return  # its owner chose how it is reached
        allowed = self._hosts or set()
        for host in headers.getlist("host"):
            name = _host_name(host)
            if address := _address(name):  # a page can rebind a name, but not an address
                is_own = address.is_loopback or address.is_unspecified or not is_private
            else:
                is_own = name == "localhost" or name.endswith(".localhost")
            if not (is_own or name in allowed or _ANY in allowed):
                raise ApiError(
                    f"this server does not answer to the host {host!r}: "
                    "allow it with --allow-host (allow_hosts in Python), or set an API key",
                    status=403,
                    code="host_not_allowed",
                )

    def _check_origin(self, scope: Scope, headers: Headers) -> None:
        origin = headers.get("origin")
        site = headers.get("sec-fetch-site")
        if origin is None and site not in ("cross-site", "same-site"):  # a page's GET may have no origin
            return
        if origin in self.origins or _ANY in self.origins:
            return
        is_same_origin = site == "same-origin" or (origin or "").partition("://")[2] == headers.get("host")
        if is_same_origin and _is_mounted(scope):  # only then can there be pages beside it
            return
        raise ApiError(
            f"this server does not answer web pages from {origin or 'another site'}: "
            "allow the origin with --allow-origin (allow_origins in Python)",
            status=403,
            code="origin_not_allowed",
        )


def _bears(key: str, headers: Headers) -> bool:
    """In the way of OpenAI's clients, or of Anthropic's."""
    scheme, _, given = headers.get("authorization", "").encode("latin-1").partition(b" ")
    is_bearer = scheme.lower() == b"bearer" and hmac.compare_digest(given, key.encode())
    return is_bearer or hmac.compare_digest(headers.get("x-api-key", "").encode("latin-1"), key.encode())


def _is_mounted(scope: Scope) -> bool:
    """Starlette leaves the outermost router in the scope, and the innermost application."""
    return bool(scope.get("root_path")) or scope["router"] is not scope["app"].router


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _host_name(host: str) -> str:
    """Without its port; empty if it is no host."""
    found = _HOST.fullmatch(host.lower())
    return (found["address"] or found["name"]).removesuffix(".") if found else ""


def _allowed_host(host: str) -> str:
    name = host if host == _ANY or _address(host) else _host_name(host)
    if not name:
        raise ValueError(f'an allowed host should be a name such as "llm.example.com", or "*", not {host!r}')
    return name


def _allowed_origin(origin: str) -> str:
    spelled = _DEFAULT_PORT.sub(r"\1\2", origin.lower().removesuffix("/"))
    if spelled != _ANY and not _ORIGIN.fullmatch(spelled):
        raise ValueError(f'an allowed origin should be like "http://localhost:3000", or "*", not {origin!r}')
    return spelled
