"""Decides who may call: the Host and Origin headers, and the API key."""

import hmac
import re
from collections.abc import Collection
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from atom_hf.modeling.errors import AtomError
from atom_hf.server.errors import ApiError

KEY_VARIABLE = "ATOM_HF_API_KEY"
HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:]+))(?::[0-9]+)?")


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"  # to listen on
    api_key: str | None = None
    allowed_hosts: Collection[str] = ()  # other names by which clients reach the server

    def __post_init__(self) -> None:
        if not (self.api_key or _is_loopback(self.host)):
            raise AtomError(
                f"Other machines could reach --host {self.host!r}, so it needs an API key. "
                f"Set {KEY_VARIABLE}, or pass --api_key."
            )

    def check(self, path: str, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        if not self._is_own(host):
            message = f"This server is not {host!r}. To give it that name, pass --allowed_hosts."
            raise ApiError(message, code="invalid_host", status=403)
        # A page can post without a preflight, so it is not enough to send no CORS headers.
        if headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            raise ApiError("Cross-origin calls are not allowed.", code="invalid_origin", status=403)
        if self.api_key and path != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.encode("latin-1"), self.api_key.encode())
            if not (is_right and scheme.lower() == "bearer"):
                message = "Send the server's API key, as 'Authorization: Bearer KEY'."
                raise ApiError(message, code="invalid_api_key", status=401)

    def _is_own(self, host: str) -> bool:
        """Against DNS rebinding, in which a page's own name comes to stand for this machine."""
        if not (parts := HOST.fullmatch(host)):
            return False
        name = parts[1] or parts[2]
        if _is_loopback(name) or name in map(str.lower, [self.host, *self.allowed_hosts]):
            return True
        return _address(name) is not None and not _is_loopback(self.host)


class Guard:
    """Plain ASGI middleware, since Starlette's `http` kind hides a client's disconnect."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self.app, self.access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http":
            try:
                self.access.check(scope["path"], Headers(scope=scope))
            except ApiError as refusal:
                app = refusal.response()
        await app(scope, receive, send)


def _address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name == "localhost"
