"""Fetches URLs for a request, from the hosts that the server's owner has allowed."""

import contextlib
import http.client
import ipaddress
import socket
import ssl
import string
import threading
import time
from collections.abc import Collection, Iterator
from urllib.parse import quote, urljoin, urlsplit

from trelliq._server.errors import Refusal

_SECONDS = 30
_MAX_REDIRECTS = 5
_PORTS = {"http": 80, "https": 443}
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class Fetcher:
    """One request's URLs share its bytes and its time."""

    def __init__(self, hosts: Collection[str], max_bytes: int) -> None:
        self._hosts = {host.lower().strip("[]") for host in hosts}
        self._max_bytes = max_bytes
        self._bytes_left = max_bytes
        self._deadline = time.monotonic() + _SECONDS

    def fetch(self, url: str) -> bytes:
        if not self._hosts:
            raise _refusal("This server doesn't fetch URLs unless it is started with --fetch-from")
        try:
            for _ in range(1 + _MAX_REDIRECTS):
                with self._get(url) as response:
                    if response.status == 200:
                        return self._read(response)
                    location = response.getheader("Location") if 300 <= response.status < 400 else None
                if location is None:
                    raise _refusal(f"{url[:200]!r} answered with the status {response.status}")
                url = urljoin(url, location)
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = f"it took over {_SECONDS} s" if time.monotonic() >= self._deadline else type(error).__name__
            raise _refusal(f"{url[:200]!r} can't be fetched ({reason})") from None
        raise _refusal(f"{url[:200]!r} redirects more than {_MAX_REDIRECTS} times")

    def _read(self, response: http.client.HTTPResponse) -> bytes:
        data = response.read(self._bytes_left + 1)
        self._bytes_left -= len(data)
        if self._bytes_left < 0:
            raise Refusal(413, f"The request's URLs hold more than {self._max_bytes >> 20} MiB. Use smaller files.")
        self._seconds_left()
        return data

    def _seconds_left(self) -> float:
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return seconds

    @contextlib.contextmanager
    def _get(self, url: str) -> Iterator[http.client.HTTPResponse]:
        parts = urlsplit(url)
        if parts.scheme not in _PORTS or not parts.hostname:
            raise _refusal(f"{url[:200]!r} isn't an http or https URL with a host")
        host, port = parts.hostname, parts.port or _PORTS[parts.scheme]
        connection = http.client.HTTPConnection(host, port)
        connection.default_port = _PORTS[parts.scheme]
        with self._connect(host, port) as raw, self._until_deadline(raw), contextlib.closing(connection):
            is_secure = parts.scheme == "https"
            connection.sock = ssl.create_default_context().wrap_socket(raw, server_hostname=host) if is_secure else raw
            target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
            connection.request("GET", quote(target, string.punctuation), headers={"User-Agent": "Trelliq"})
            with connection.getresponse() as response:
                yield response

    def _connect(self, host: str, port: int) -> socket.socket:
        """It connects to the very address that it has checked, as a name could give another the next time."""
        is_named = host in self._hosts
        if not (is_named or "*" in self._hosts):
            raise _refusal(f"The server wasn't started with --fetch-from for the host {host[:100]!r}")
        addresses = [str(entry[4][0]) for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
        if not (is_named or all(map(is_public, addresses))):
            raise _refusal(f"{host[:100]!r} has a private address, so --fetch-from would have to name it")
        for address in addresses[:-1]:
            with contextlib.suppress(OSError):
                return socket.create_connection((address, port), self._seconds_left() / 2)
        return socket.create_connection((addresses[-1], port), self._seconds_left())

    @contextlib.contextmanager
    def _until_deadline(self, connected: socket.socket) -> Iterator[None]:
        """A socket's own timeout starts again with each byte."""
        with connected.dup() as same:

            def cut() -> None:
                with contextlib.suppress(OSError):
                    same.shutdown(socket.SHUT_RDWR)

            timer = threading.Timer(self._seconds_left(), cut)
            timer.start()
            try:
                yield
            finally:
                timer.cancel()


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return address.is_global and not (address.is_multicast or address.is_reserved)


def _refusal(reason: str) -> Refusal:
    return Refusal(400, f"{reason}. Send the picture as a data URL.", code="url_not_fetched")
