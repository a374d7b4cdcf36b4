"""HTTP for the stores that speak it: one connection pool, and network failures put into words."""

import ipaddress
import os
import socket
import ssl
import urllib.request
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from stoker.api.errors import AccessDenied, BadInput, StokerError, Unavailable
from stoker.api.objects import StoredObject
from stoker.sources.block_client import BlockClient
from stoker.sources.settings import Settings

CONNECT_TIMEOUT = 5.0
SILENCE_TIMEOUT = 15.0
_WRITE_TIMEOUT = aiohttp.ClientTimeout(total=300, sock_connect=CONNECT_TIMEOUT, sock_read=60)
"""A store may be silent while it copies or joins parts. One that stops reading is noticed only by the total."""
_SLICE = 1 << 20

_METADATA_SERVICES = {"100.100.100.200", "168.63.129.16", "fd00:ec2::254", "fd00:ec2::23", "fd20:ce::254"}


class _Body(aiohttp.Payload):
    """Sent in slices, or the connection's buffer would hold a second copy."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data, content_type="application/octet-stream")
        self._size = len(data)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return str(self._value, encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        for start in range(0, len(self._value), _SLICE):
            await writer.write(memoryview(self._value)[start : start + _SLICE])


class Transport:
    def __init__(self, settings: Settings, ca_file: str | None = None) -> None:
        self._trusted = settings.trusted
        self._hosts = settings.hosts
        self._ca_file = ca_file or None
        self._ca_text = settings.credentials.get("ca.crt")
        self._session: aiohttp.ClientSession | None = None
        self._block_clients: dict[str, BlockClient | None] = {}
        self._proxies: dict[str | None, str | None] = {}

    @property
    def session(self) -> aiohttp.ClientSession:
        """Made at first use, since it belongs to the running loop."""
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, ssl=self._tls(), socket_factory=self._new_socket),
                timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT, sock_read=SILENCE_TIMEOUT),
                headers={"Accept-Encoding": "identity", "User-Agent": "stoker"},
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,
                requote_redirect_url=False,
                read_bufsize=1 << 20,
                middlewares=[self._only_allowed_hosts] if self._hosts else [],
            )
        return self._session

    def block_client(self, origin: str) -> BlockClient | None:
        """None where there is a proxy to speak to, or a refusal to word."""
        if origin not in self._block_clients:
            url, client = URL(origin), None
            if not self.proxy(url) and (not self._hosts or self._hosts.allow(url.scheme, url.raw_host or "", url.port)):
                tls = self._tls() if url.scheme == "https" else None
                context = ssl.create_default_context() if tls is True else tls or None
                client = BlockClient(url, context, self._new_socket, CONNECT_TIMEOUT, SILENCE_TIMEOUT)
            self._block_clients[origin] = client
        return self._block_clients[origin]

    def _new_socket(self, address: Any) -> socket.socket:
        # Checked when connecting, so that neither a DNS name nor a redirect gets around it.
        family, kind, protocol, _, (host, *_) = address
        if not self._trusted and is_node_service(host):
            raise AccessDenied(f"{host} is reserved for the node's own services")
        return socket.socket(family, kind, protocol)

    async def _only_allowed_hosts(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Runs for each redirect too."""
        url = request.url
        if self._hosts and not self._hosts.allow(url.scheme, url.raw_host or "", url.port):
            raise AccessDenied(f"{url.origin()} is not among the runtime's allow.endpoints")
        return await send(request)

    def _tls(self) -> ssl.SSLContext | bool:
        if not (self._ca_file or self._ca_text):
            return True
        try:
            return ssl.create_default_context(cafile=self._ca_file, cadata=self._ca_text)
        except (OSError, TypeError) as error:
            raise BadInput(f"cannot load the CA certificates in {self._ca_file or 'ca.crt'}: {error}") from None

    def proxy(self, url: URL) -> str | None:
        # aiohttp's trust_env would look this up in a thread for every request.
        host = url.raw_host
        if host not in self._proxies:
            direct = not self._trusted or urllib.request.proxy_bypass(host or "")
            self._proxies[host] = None if direct else urllib.request.getproxies().get(url.scheme)
        return self._proxies[host]

    @asynccontextmanager
    async def request(
        self, method: str, url: str, headers: Mapping[str, str], *, follow: bool = False, body: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """`url` is sent as it is. Failures while the body is read are translated too."""
        target = URL(url, encoded=True)
        sending: dict[str, Any] = {} if body is None else {"data": _Body(body), "timeout": _WRITE_TIMEOUT}
        try:
            response = await self.session.request(
                method, target, headers=headers, allow_redirects=follow, proxy=self.proxy(target), **sending
            )
            async with response:
                yield response
        except (aiohttp.ClientError, OSError) as error:
            raise network_failure(error, target.host_port_subcomponent or "") from None

    async def close(self) -> None:
        for client in filter(None, self._block_clients.values()):
            client.close()
        if self._session is not None:
            await self._session.close()


def is_node_service(address: str) -> bool:
    """Whether a cloud hands out the node's identity at this address."""
    ip = ipaddress.ip_address(address)
    ip = getattr(ip, "ipv4_mapped", None) or ip
    return ip.is_link_local or str(ip) in _METADATA_SERVICES


def network_failure(error: BaseException, host: str) -> StokerError:
    """Worded here because aiohttp's messages quote the URL, which can hold a token."""
    match error:
        case aiohttp.ClientConnectorCertificateError():
            cause = getattr(error.certificate_error, "verify_message", "not trusted")
            return StokerError(f"bad TLS certificate at {host}: {cause}")
        case aiohttp.ClientSSLError():
            return Unavailable(f"TLS handshake with {host} failed; is it a plain http:// endpoint?")
        case aiohttp.ClientConnectorDNSError():
            return Unavailable(f"cannot reach {error.host}: the name does not resolve")
        case aiohttp.ClientConnectorError():
            cause = os.strerror(error.errno) if error.errno else "connection failed"
            return Unavailable(f"cannot reach {error.host}:{error.port}: {cause}")
        case aiohttp.TooManyRedirects() | aiohttp.RedirectClientError() | aiohttp.InvalidURL():
            return StokerError(f"{host} redirects in a loop or to an unusable address")
        case TimeoutError():
            return Unavailable(f"{host} stopped answering")
    return Unavailable(f"the connection to {host} broke ({type(error).__name__})")


def query_string(params: Mapping[str, str]) -> str:
    """Sorted and fully escaped, which is the form that gets signed."""
    return "&".join([f"{name}={quote(value, safe='')}" for name, value in sorted(params.items())])


def range_header(stored: StoredObject, offset: int, length: int) -> dict[str, str]:
    return {} if length == stored.size else {"range": f"bytes={offset}-{offset + length - 1}"}
