"""A mount's drafts, from the first change to the store having them. A version is published whole or not at all."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from stoker.api.errors import Refusal, StokerError, VersionGone
from stoker.api.objects import StoredObject
from stoker.cache_worker.pacing import pauses
from stoker.cache_worker.writing import journal, parts
from stoker.cache_worker.writing.draft import Draft
from stoker.cache_worker.writing.nodes import Node, Nodes
from stoker.cache_worker.writing.record import Place
from stoker.cache_worker.writing.sending import Sending
from stoker.cache_worker.writing.setting import Setting
from stoker.cache_worker.writing.turns import Turns
from stoker.protocol.process import spawn
from stoker.sources.writing import Upload, UploadLost

log = logging.getLogger(__name__)

_GRACE_SECONDS = 0.2
"""A file is often renamed right after it is closed, which would start its upload again."""
_TRIES = 3


class Drafts:
    def __init__(self, setting: Setting, nodes: Nodes, turns: Turns, folder: Path) -> None:
        self.problem = ""
        """Why the last upload in the background failed, until none is pending."""
        self._setting, self._nodes, self._turns, self._folder = setting, nodes, turns, folder
        self._sendings: dict[Node, Sending] = {}
        self._background: dict[Node, asyncio.Task[None]] = {}
        self._aborts: set[asyncio.Task[None]] = set()
        self._recover()

    @property
    def pending(self) -> list[Node]:
        return [node for node in self._nodes.drafted if node.record.pending]

    @property
    def is_aborting(self) -> bool:
        return bool(self._aborts)

    def of(self, node: Node) -> Draft:
        if not node.draft:
            node.draft = Draft(node, self._nodes, self._folder, self._setting.staging, self._setting.filler)
            self._nodes.drafted.add(node)
            self._nodes.save(node)
        return node.draft

    async def written(self, node: Node, offset: int, length: int) -> None:
        """Starts on the parts that are finished. With write-back, the processor goes to the writer instead."""
        if node.record.place != Place.NAMED:
            return
        first = parts.part_at(offset)
        ends_a_part = offset + length >= first.offset + first.length
        if node in self._sendings or (ends_a_part and not self._setting.write_back):
            (await self._sending(node)).written(offset, length)

    async def publish(self, node: Node) -> None:
        """Returns once the store has the file as it is. The caller holds its content."""
        record, tries = node.record, 0
        while record.dirty and record.place == Place.NAMED:
            before = self._circumstances(node)
            try:
                await self._try(node)
            except (StokerError, Refusal, OSError) as error:
                self.start_over(node)
                if before != self._circumstances(node) or record.place != Place.NAMED:
                    continue
                if not isinstance(error, VersionGone | UploadLost) or (tries := tries + 1) == _TRIES:
                    raise
                await self.of(node).stand_alone()  # another writer may have come first, but the cache may have the rest

    async def defer(self, node: Node) -> None:
        """Returns once the draft is safe on this node, and publishes it in the background."""
        draft = self.of(node)
        await asyncio.to_thread(lambda: os.fsync(draft.file.fd))
        if node.draft is draft and node.record.place == Place.NAMED:
            node.record.pending = True
            self._nodes.save(node)
            self._resume(node)
            await self._nodes.journal.sync()

    def start_over(self, node: Node) -> None:
        """What was sent of it is of no use any more."""
        if sending := self._sendings.pop(node, None):
            self._abort(sending.abort())

    def drop(self, node: Node, keep_file: bool = False) -> None:
        self.start_over(node)
        if draft := node.draft:
            record, node.draft = node.record, None
            record.has_draft = record.dirty = record.pending = False
            self._nodes.drafted.discard(node)
            self._nodes.save(node)
            draft.release_room()
            if not keep_file:
                draft.unlink()
        self._nodes.drop_if_unused(node)

    def close(self) -> None:
        for task in (*self._background.values(), *self._aborts):
            task.cancel()
        for sending in self._sendings.values():
            sending.stop()

    def _circumstances(self, node: Node) -> tuple[object, ...]:
        """A try that failed is worth repeating if these have changed."""
        return node.record.path, node.details, node.record.base, self._setting.link.configs

    async def _sending(self, node: Node) -> Sending:
        def begun(upload: Upload) -> None:
            node.record.upload = upload.key, upload.id
            self._nodes.save(node)

        writer = await self._setting.writer(node.record.path)
        if node in self._sendings and not self._sendings[node].is_current:
            self.start_over(node)
        if node not in self._sendings:
            self._sendings[node] = Sending(node, self.of(node), writer, self._setting.buffers, begun)
        return self._sendings[node]

    async def _try(self, node: Node) -> None:
        """Does nothing if the file is renamed or removed meanwhile."""
        draft, record, sending = self.of(node), node.record, None
        if 0 < draft.appended <= parts.FIRST_PART < record.inherited and await self._append(node, draft):
            return
        if draft.size > parts.FIRST_PART:
            sending = await self._sending(node)
            try:
                tags = await sending.send_the_rest()
            except asyncio.CancelledError:
                if self._sendings.get(node) is sending or (task := asyncio.current_task()) is None or task.cancelling():
                    raise
                return
        else:
            await draft.fill(0, draft.size)
        async with self._turns.shared(), node.naming:
            is_overtaken = sending and (self._sendings.get(node) is not sending or not sending.is_current)
            if is_overtaken or record.place != Place.NAMED:
                return
            if sending:
                stored = await sending.complete(tags)
                del self._sendings[node]
            else:
                writer = await self._setting.writer(record.path)
                async with self._setting.buffers.taken(draft.size):
                    stored = await writer.put(record.path, await draft.read(0, draft.size), node.details)
            await self._published(node, draft, stored)
        await self._setting.keeping.hand_on(node.file)

    async def _append(self, node: Node, draft: Draft) -> bool:
        record = node.record
        async with self._turns.shared(), node.naming:
            writer = await self._setting.writer(record.path)
            if writer.store.copies_parts or not record.base or record.base.key != record.path:
                return False
            async with self._setting.buffers.taken(draft.appended):
                stored = await writer.append(
                    record.base, await draft.read(record.inherited, draft.appended), node.details
                )
            if not stored:
                return False
            await self._published(node, draft, stored)
        await self._setting.keeping.hand_on(node.file)
        return True

    async def _published(self, node: Node, draft: Draft, stored: StoredObject) -> None:
        old, was_pending = node.file if node.record.base else None, node.record.pending
        node.record.base, node.record.upload = stored, None
        self._setting.live.doubt(stored.key)
        self.drop(node, keep_file=True)  # first, or the next worker might write to a cache file
        try:
            if was_pending:  # or after a power cut it would be sent again, over whatever came later
                await self._nodes.journal.sync()
            await self._setting.keeping.published(draft, node.file, old)
        finally:
            draft.unlink()

    def _resume(self, node: Node) -> None:
        async def persist() -> None:
            await self._setting.filler.cache.loaded()
            for pause in pauses(_GRACE_SECONDS):
                await asyncio.sleep(pause)
                async with node.content:
                    try:
                        if node.record.pending:
                            await self.publish(node)
                        del self._background[node]
                        return
                    except (StokerError, Refusal, OSError) as error:
                        cause = os.strerror(error.errno) if isinstance(error, Refusal) else error
                        self.problem = f"{node.record.path}: {cause}"
                        log.warning("an upload failed, and will be tried again: %s", self.problem)

        if node not in self._background:
            if not self._background:
                self.problem = ""
            self._background[node] = spawn(persist())

    def _abort(self, work: Coroutine[Any, Any, None]) -> None:
        self._aborts.add(task := spawn(work))
        task.add_done_callback(self._aborts.discard)

    def _recover(self) -> None:
        async def abort(upload: Upload) -> None:
            with contextlib.suppress(StokerError, Refusal):
                await (await self._setting.writer(upload.key)).abort(upload)

        for node in self._nodes:
            record = node.record
            if record.upload:
                self._abort(abort(Upload(*record.upload)))
                record.upload = None
            if record.has_draft and not (self._folder / str(record.id)).exists():
                log.error("the draft of %s is gone from the disk", record.path)
                record.has_draft = record.dirty = record.pending = False
                self._nodes.disown(node)
            if record.has_draft:
                self.of(node)
            if record.pending:
                self._resume(node)
        for path in set(self._folder.iterdir()) - {node.draft.path for node in self._nodes.drafted if node.draft}:
            if path.name != journal.NAME:
                path.unlink()
