"""Where a preload puts its files."""

from collections.abc import Sequence
from typing import Protocol

from stoker.api.errors import PeerDown, Unavailable
from stoker.api.objects import File
from stoker.cache_worker.filling.filler import Filler
from stoker.cache_worker.filling.gate import Urgency
from stoker.cache_worker.tiers.eviction import Standing, charge
from stoker.protocol.cache_files import block_count
from stoker.protocol.peer_messages import Keep, Kept
from stoker.protocol.worker_messages import Located


class Destination(Protocol):
    def blocks(self, file: File) -> Sequence[int]:
        """Those of the file's blocks that belong here."""

    def is_loaded(self, file: File, block: int) -> bool:
        """May say no when it cannot tell at once."""

    async def load(self, file: File, block: int) -> bool:
        """False if there is no room."""

    async def holds(self, file: File, block: int) -> bool: ...


def footprint(files: int, total_bytes: int) -> int:
    """Allows each file the half page that it wastes on average."""
    return total_bytes + files * charge(1) // 2


def fits_here(filler: Filler, files: int, total_bytes: int) -> bool:
    share, needed = filler.share, footprint(files, total_bytes)
    if share.roster.me.weight and share.copies == len(share.roster.placement.owners):
        return needed <= filler.cache.space.potential(Standing.KEPT)
    return needed <= filler.cache.space.potential(Standing.SPARE)


class ThisNode:
    """Whole files, for this node's readers. Their owners get them on the way."""

    def __init__(self, filler: Filler) -> None:
        self._filler = filler

    def blocks(self, file: File) -> Sequence[int]:
        return range(block_count(file.stored.size))

    def is_loaded(self, file: File, block: int) -> bool:
        cache = self._filler.cache
        copy = next(cache.copies(file, block), None)
        return bool(copy and copy.is_whole and copy.standing is not Standing.ROLLING and cache.find(file, block))

    async def load(self, file: File, block: int) -> bool:
        if not isinstance(await self._filler.get(file, block, Urgency.PRELOAD), Located):
            return False
        copy = next(self._filler.cache.copies(file, block), None)
        if self._filler.share.owns_whole(file) and not (copy and copy.standing is Standing.KEPT):
            await self._filler.keep(file, block)
        return True

    async def holds(self, file: File, block: int) -> bool:
        return bool(self._filler.cache.find(file, block, touch=False))


class Owners:
    """Each block to its owner, without coming here."""

    def __init__(self, filler: Filler) -> None:
        self._filler = filler

    def blocks(self, file: File) -> Sequence[int]:
        return range(block_count(file.stored.size))

    def is_loaded(self, file: File, block: int) -> bool:
        return False

    async def load(self, file: File, block: int) -> bool:
        return await self._keep(file, block, fill=True)

    async def holds(self, file: File, block: int) -> bool:
        return await self._keep(file, block, fill=False)

    async def _keep(self, file: File, block: int, fill: bool) -> bool:
        filler = self._filler
        for member in filler.share.route(file, block):
            try:
                reply = await filler.share.roster.call(member, Keep(filler.uid, file, block, fill=fill))
                return reply.message == Kept(True)
            except (PeerDown, Unavailable):
                continue
        if fill:
            await filler.own(file, block, Urgency.PRELOAD)
        return await filler.keep(file, block)


class OwnShare:
    """The blocks that this worker owns, or with `everything` all of them; safe from giving way to a spare copy."""

    def __init__(self, filler: Filler, everything: bool) -> None:
        self._filler = filler
        self._everything = everything

    def blocks(self, file: File) -> Sequence[int]:
        blocks, share = range(block_count(file.stored.size)), self._filler.share
        return blocks if self._everything else [each for each in blocks if share.roster.me in share.owners(file, each)]

    def is_loaded(self, file: File, block: int) -> bool:
        copy = next(self._filler.cache.copies(file, block), None)
        return bool(copy and (copy.is_whole or not self._everything)) and self._filler.cache.is_kept(file, block)

    async def load(self, file: File, block: int) -> bool:
        await self._filler.get(file, block, Urgency.PRELOAD, gather=self._everything)
        return await self._filler.keep(file, block)

    async def holds(self, file: File, block: int) -> bool:
        return self._filler.cache.is_kept(file, block)
