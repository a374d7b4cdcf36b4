"""The addresses that an administrator allows: `minio.storage`, `*.amazonaws.com`, `minio:9000` or `https://minio`."""

import re
from collections.abc import Iterable

from stoker.api.errors import BadInput

HOST_PATTERN = r"^\s*(?:(https?)://)?((?:\*\.)?[A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?/?\s*$"


class Hosts:
    def __init__(self, patterns: Iterable[str]) -> None:
        self._allowed: list[tuple[str | None, str, int | None]] = []
        for pattern in patterns:
            if not (match := re.fullmatch(HOST_PATTERN, pattern)):
                raise BadInput(f"{pattern[:80]!r} is not a host: write it like minio.storage:9000 or *.amazonaws.com")
            self._allowed.append((match[1], _plain(match[2]), int(match[3]) if match[3] else None))

    def allow(self, scheme: str, host: str, port: int | None) -> bool:
        """A pattern without a scheme or a port allows any."""
        host = _plain(host)
        return any(
            its_scheme in (None, scheme)
            and its_port in (None, port)
            and (host.endswith(its_host[1:]) if its_host.startswith("*") else host == its_host)
            for its_scheme, its_host, its_port in self._allowed
        )


def _plain(host: str) -> str:
    return host.strip("[]").removesuffix(".").lower()
