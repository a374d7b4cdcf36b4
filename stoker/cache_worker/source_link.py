"""A dataset's source, which is checked before it is used and replaced when its settings change."""

import asyncio
import contextlib
from collections.abc import Iterator

from stoker.api.errors import StokerError, Unavailable, VersionGone
from stoker.api.source_config import SourceConfig
from stoker.protocol.process import spawn
from stoker.sources.base import Source
from stoker.sources.registry import open_source

_PATIENCE_SECONDS = 60
_DRAIN_SECONDS = 120


def pauses() -> Iterator[float]:
    """Seconds to wait between tries of something that is tried for ever."""
    pause = 1.0
    while True:
        yield pause
        pause = min(2 * pause, 30)


class SourceLink:
    def __init__(self) -> None:
        self.identity = ""
        self.problem: StokerError | None = None
        """The latest failure that concerns the whole source, until something works again."""
        self._source: Source | None = None
        self._usable = asyncio.Event()

    def replace(self, config: SourceConfig) -> None:
        if self._source:
            spawn(_close_later(self._source))
        self._source, self.identity, self.problem = None, "", None
        self._usable.clear()
        self._source = open_source(config)
        self.identity = self._source.identity

    async def check(self) -> None:
        assert self._source
        await self._source.check()
        self.problem = None
        self._usable.set()

    async def get(self, identity: str) -> Source:
        """The source, for a snapshot that was taken of `identity`."""
        if not self._usable.is_set():
            if self.problem is None or isinstance(self.problem, Unavailable):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._usable.wait(), _PATIENCE_SECONDS)
            if not self._usable.is_set():
                raise StokerError(str(self.problem or "the source has not answered yet"))
        if identity != self.identity:
            raise VersionGone("the dataset has another source now than when this snapshot was taken")
        assert self._source
        return self._source

    async def close(self) -> None:
        if self._source:
            await self._source.close()


async def _close_later(source: Source) -> None:
    try:
        await asyncio.sleep(_DRAIN_SECONDS)
    finally:
        await source.close()
