"""Reading one open file when the kernel does not do it by passthrough: from the cache, else through the worker."""

import asyncio
import os
from typing import NamedTuple

from stoker.api.buffers import uncleared
from stoker.api.errors import StokerError
from stoker.fuse_sidecar.cache_view import CacheFile, CacheView
from stoker.fuse_sidecar.meter import Meter
from stoker.fuse_sidecar.nodes import Node
from stoker.fuse_sidecar.worker_link import WorkerLink
from stoker.protocol import worker_messages as messages
from stoker.protocol.cache_files import BLOCK_SIZE, block_length, block_name, object_name
from stoker.protocol.descriptor import Descriptor

_TRIES = 20
_KEPT_BLOCKS = 8
"""Block files held open, for the threads that share this file. Held, they cannot give their space back."""


class Piece(NamedTuple):
    file: Descriptor
    offset: int


class Reader:
    def __init__(
        self, node: Node, worker: WorkerLink, cache: CacheView, meter: Meter, whole: Descriptor | None
    ) -> None:
        self._node, self.id = node, node.id
        self._worker = worker
        self._cache, self._meter = cache, meter
        self._fetched: set[int] = set()
        self._fetching: dict[int, asyncio.Future[Piece]] = {}
        self.drop()
        self.whole: Descriptor | None = whole
        self._began_cold = not whole

    def drop(self) -> None:
        """Let go of every cache file, so that evicting them frees their space."""
        self.whole = None
        self._blocks: dict[int, Piece] = {}
        self._sparse: tuple[str, Descriptor] | None = None
        self._sparse_blocks: set[int] = set()

    def has_become_whole(self) -> bool:
        """Whether the file was opened before it was cached, and now is."""
        return self._began_cold and bool(self.whole or self._cache.open(object_name(self.id), self._node.size))

    async def read(self, offset: int, length: int) -> bytes | bytearray:
        end = min(offset + length, self._node.size)
        parts = []
        while offset < end:
            block, within = divmod(offset, BLOCK_SIZE)
            count = min(end - offset, BLOCK_SIZE - within)
            parts.append(await self._read_block(block, within, count))
            offset += count
        return parts[0] if len(parts) == 1 else b"".join(parts)

    async def piece(self, block: int) -> Piece:
        """Where a block's bytes are, once they are somewhere."""
        if piece := self._at_hand(block):
            return piece
        if block not in self._fetching:
            self._fetching[block] = asyncio.ensure_future(self._fetch(block))
            self._fetching[block].add_done_callback(lambda _: self._fetching.pop(block))
        return await asyncio.shield(self._fetching[block])

    async def _read_block(self, block: int, within: int, count: int) -> bytes | bytearray:
        piece = self._at_hand(block)
        if not piece and self._worker.fetches_ranges and block not in self._fetching:
            piece = await self._ask(block, False, (within, count))
        piece = piece or await self.piece(block)
        if block not in self._fetched and isinstance(piece.file, CacheFile):
            self._meter.read_bytes[piece.file.directory] += count
        for _ in range(_TRIES):
            try:
                return await _read_exactly(piece, within, count)
            except OSError:  # the cache disk is failing, or the worker has taken back a block in memory
                piece = await self._ask(block, in_memory=True) or piece
        raise StokerError("the block that the worker handed over cannot be read")

    def _at_hand(self, block: int) -> Piece | None:
        if self.whole:
            return Piece(self.whole, block * BLOCK_SIZE)
        if self._sparse and block in self._sparse_blocks:
            return Piece(self._sparse[1], block * BLOCK_SIZE)
        return self._blocks.get(block) or self._find(block)

    def _find(self, block: int) -> Piece | None:
        node = self._node
        self.whole = self._cache.open(object_name(node.id), node.size)
        if self.whole:
            return Piece(self.whole, block * BLOCK_SIZE)
        if node.size > BLOCK_SIZE and (
            file := self._cache.open(block_name(node.id, block), block_length(node.size, block))
        ):
            self._worker.notify(messages.Reading(node.path, node.id, block))
            return self._keep(block, Piece(file, 0))
        return None

    async def _fetch(self, block: int) -> Piece:
        # A located file can be evicted before we open it, and may be out of our sight altogether.
        for in_memory in (False, False, True):
            if piece := await self._ask(block, in_memory):
                return piece
        raise StokerError("the worker did not hand over the block")

    async def _ask(self, block: int, in_memory: bool, span: tuple[int, int] | None = None) -> Piece | None:
        node = self._node
        self._fetched.add(block)
        reply = await self._worker.call(messages.Fetch(node.path, node.id, block, in_memory, span))
        if span and isinstance(reply.message, messages.Alone):
            return Piece(reply.descriptors[0], -span[0])  # good for this one read
        if not isinstance(located := reply.message, messages.Located):
            return self._keep(block, Piece(reply.descriptors[0], 0))
        if self._sparse and self._sparse[0] == located.name:
            file: Descriptor | None = self._sparse[1]
        else:
            file = self._cache.open_in(located.cache_dir, located.name)
        if not file:
            return None
        if located.name == object_name(node.id):
            self.drop()
            self.whole = file
        elif located.name == block_name(node.id, block):
            self._keep(block, Piece(file, 0))
        else:  # being filled: only the blocks that the worker has named in this very file are more than holes
            if not self._sparse or self._sparse[1] is not file:
                self._sparse, self._sparse_blocks = (located.name, file), set()
            self._sparse_blocks.add(block)
        return Piece(file, located.offset)

    def _keep(self, block: int, piece: Piece) -> Piece:
        self._blocks[block] = piece
        if len(self._blocks) > _KEPT_BLOCKS:
            del self._blocks[next(iter(self._blocks))]
        return piece


async def _read_exactly(piece: Piece, within: int, count: int) -> bytes | bytearray:
    """Reads what is in the page cache at once; waiting for the disk would stall every other request."""
    data = uncleared(count)
    try:
        if os.preadv(piece.file.fd, [data], piece.offset + within, os.RWF_NOWAIT) == count:
            return data
    except OSError:
        pass
    whole = await asyncio.to_thread(lambda: os.pread(piece.file.fd, count, piece.offset + within))
    if len(whole) != count:
        raise OSError("a cache file is shorter than it should be")
    return whole
