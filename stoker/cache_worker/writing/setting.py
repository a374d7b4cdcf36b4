"""What the writable mounts of one dataset share."""

import errno
from dataclasses import dataclass

from stoker.api.errors import Refusal
from stoker.cache_worker.filling.filler import Filler
from stoker.cache_worker.filling.source_link import SourceLink
from stoker.cache_worker.snapshots.live import LiveNames
from stoker.cache_worker.writing.keeping import Keeping
from stoker.cache_worker.writing.sending import Buffers
from stoker.cache_worker.writing.staging import Staging
from stoker.sources.writer import Writer


@dataclass
class Setting:
    link: SourceLink
    filler: Filler
    live: LiveNames
    staging: Staging
    keeping: Keeping
    buffers: Buffers
    write_back: bool = False

    async def writer(self, path: str) -> Writer:
        if not (writer := (await self.link.get()).writer(path)):
            raise Refusal(errno.EROFS)
        if not writer.fits(path):
            raise Refusal(errno.ENAMETOOLONG)
        return writer
