"""Who may call the server."""

import hmac
import ipaddress
import re
import socket

from starlette.datastructures import Headers

from .errors import ApiError
from .options import Options

_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[^]]*)\]|(?P<name>[^:]*))(?::\d*)?")


def _name_in(host: str) -> str:
    found = _HOST_AND_PORT.fullmatch(host)
    return ((found["ipv6"] or found["name"] or "") if found else host).lower().removesuffix(".")


def is_loopback(name: str) -> bool:
    return name == "localhost" or bool((address := _address(name)) and address.is_loopback)


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


class Access:
    """A web page can send requests to loopback, and can read the answers if it points its own name at loopback.

    The first kind bears the page's `Origin`, and the second has the page's name as its `Host`.
    """

    def __init__(self, options: Options) -> None:
        self._is_public = not is_loopback(options.host)
        own_names = [socket.gethostname()] if self._is_public else []
        self._names = set(map(_name_in, (options.host, *own_names, *options.allowed_hosts)))
        self.origins = [each.lower().removesuffix("/") for each in options.allowed_origins]
        self._key = options.api_key

    def check(self, headers: Headers, needs_key: bool) -> None:
        name = _name_in(headers.get("host", ""))
        if not (is_loopback(name) or name in self._names or (self._is_public and _address(name))):
            raise ApiError(f"The Host {name!r} is not this server's name. --allow-host adds one.", status=403)
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in self.origins and "*" not in self.origins:
            raise ApiError(f"Web pages from the Origin {origin!r} are refused. --allow-origin admits one.", status=403)
        if self._key is not None and needs_key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode("latin-1"), self._key.encode()):
                message = "The API key is wrong or missing. Send it as 'Authorization: Bearer KEY'."
                raise ApiError(message, status=401, code="invalid_api_key")
