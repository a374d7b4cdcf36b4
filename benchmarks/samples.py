"""Where a training script gets its files: a folder, or the store itself."""

import os
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path
from typing import Protocol
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

from benchmarks.store.bucket import BUCKET
from benchmarks.store.process import SlowStore


class Samples(Protocol):
    def names(self) -> list[str]: ...

    def read(self, name: str) -> bytes: ...


@dataclass
class FolderSamples:
    root: Path

    def names(self) -> list[str]:
        return sorted(os.path.join(folder, name) for folder, _, names in os.walk(self.root) for name in names)

    def read(self, name: str) -> bytes:
        with open(name, "rb") as file:
            return file.read()


@dataclass
class StoreSamples:
    """One GET for each file, on a connection that each loader keeps open."""

    store: SlowStore
    prefix: str

    def names(self) -> list[str]:
        keys: list[str] = []
        while True:
            query = urlencode({"list-type": 2, "prefix": self.prefix, "start-after": keys[-1] if keys else ""})
            page = ElementTree.fromstring(self._get(f"/{BUCKET}?{query}"))
            keys += (key.text or "" for key in page.iterfind("{*}Contents/{*}Key"))
            if page.findtext("{*}IsTruncated") != "true":
                return keys

    def read(self, name: str) -> bytes:
        return self._get(f"/{BUCKET}/{quote(name)}")

    @cached_property
    def _connection(self) -> HTTPConnection:
        return self.store.connect()

    def _get(self, target: str) -> bytes:
        self._connection.request("GET", target)
        response = self._connection.getresponse()
        body = response.read()
        if response.status != HTTPStatus.OK:
            raise OSError(f"the store answered {response.status} for {target}")
        return body
