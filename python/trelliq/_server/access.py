"""Who may use the server: keys, web pages and host names."""

import hashlib
import hmac
import ipaddress
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from trelliq._server.errors import Refusal
from trelliq._server.settings import Settings

# Desktop applications and editors that are built on a browser. No web page can have such an origin.
_APPLICATION_SCHEMES = ("app://", "tauri://", "vscode-file://", "vscode-webview://")
# Nobody can register a name in these, as Docker's host.docker.internal is.
_PRIVATE_DOMAINS = ("localhost", "internal")


class Access:
    def __init__(self, settings: Settings) -> None:
        self._api_keys = _digests(key.encode() for key in settings.api_keys)
        self._admin_keys = _digests(key.encode() for key in settings.admin_keys)
        self._origins = {origin.lower().removesuffix("/") for origin in settings.origins}
        self._names = {_host_name(origin.partition("://")[2]) for origin in self._origins}
        # A page can't come by a key that it wasn't given.
        self._takes_any_page = bool(self._api_keys) or "*" in self._origins
        self._takes_any_name = self._takes_any_page or settings.no_auth

    def check_page(self, headers: Headers) -> None:
        """Refuses a browser that acts for another site, even if that site has pointed its own name at this machine."""
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        name = _host_name(host)
        is_our_name = name in self._names or _is_private(name)
        if not (is_our_name or self._takes_any_name):
            raise Refusal(
                403,
                f"A server without a key doesn't answer to the name {host[:100]!a}. Use its address, or start it "
                "with --api-key, or with --allow-origin and a URL of that name.",
                code="host_not_allowed",
            )
        if origin is None or self._takes_any_page or (origin := origin.lower()) in self._origins:
            return
        if not (origin.startswith(_APPLICATION_SCHEMES) or (is_our_name and origin == f"http://{host}")):
            raise Refusal(
                403,
                f"A server without a key doesn't serve web pages from {origin[:100]!a}. "
                "Start it with --api-key, or with --allow-origin and that origin.",
                code="origin_not_allowed",
            )

    def is_admin(self, headers: Headers) -> bool:
        return _has_one_of(headers, self._admin_keys)

    def check_key(self, headers: Headers) -> None:
        if self._api_keys and not _has_one_of(headers, self._api_keys + self._admin_keys):
            raise Refusal(
                401,
                'The API key is missing or wrong. Send it as "Authorization: Bearer KEY", or in x-api-key.',
                code="invalid_api_key",
            )

    def check_admin_key(self, headers: Headers) -> None:
        if not self._admin_keys:
            raise Refusal(
                403, "This needs an admin key, and the server has none. Start it with --admin-key.", code="no_admin_key"
            )
        if not self.is_admin(headers):
            raise Refusal(
                401,
                'The admin key is missing or wrong. Send it as "Authorization: Bearer KEY", or in x-admin-key.',
                code="invalid_admin_key",
            )


def _digests(keys: Iterable[bytes]) -> list[bytes]:
    """These have one length, so that comparing them tells nothing about a key's."""
    return [hashlib.sha256(key).digest() for key in keys]


def _has_one_of(headers: Headers, known: list[bytes]) -> bool:
    given = [headers.get("x-api-key", ""), headers.get("x-admin-key", "")]
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        given.append(token)
    digests = _digests(key.encode("latin-1").strip() for key in given)
    return sum(hmac.compare_digest(digest, key) for digest in digests for key in known) > 0


def _host_name(authority: str) -> str:
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return authority


def _is_private(name: str) -> bool:
    """Whether no web site can have this name."""
    if "." not in name or name.rpartition(".")[2] in _PRIVATE_DOMAINS:
        return True
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
