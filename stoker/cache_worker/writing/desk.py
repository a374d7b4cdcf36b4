"""One writable mount in the worker. What arrives here comes from an untrusted server."""

import asyncio
import contextlib
import errno
import logging
import shutil
import time
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from stoker.api.errors import BadInput, Refusal
from stoker.cache_worker.tiers.payload import FilePart
from stoker.cache_worker.writing.changes import Changes
from stoker.cache_worker.writing.contents import Contents
from stoker.cache_worker.writing.drafts import Drafts
from stoker.cache_worker.writing.names import Names, path_in
from stoker.cache_worker.writing.nodes import Nodes
from stoker.cache_worker.writing.renaming import Renaming
from stoker.cache_worker.writing.setting import Setting
from stoker.cache_worker.writing.staging import FULL
from stoker.cache_worker.writing.turns import Turns
from stoker.protocol import write_messages as messages
from stoker.protocol.channel import Message
from stoker.protocol.descriptor import Descriptor

log = logging.getLogger(__name__)

MAX_HANDLES = 16_384
MAX_DRAFTS = 8192
"""Each takes a descriptor of the worker's. A further file waits for one of them to be uploaded."""
_REMEMBERED = 1024
_ONLY_ASKING = (
    messages.Stat,
    messages.Read,
    messages.ReadDirectory,
    messages.AskPath,
    messages.AskSpace,
    messages.Forget,
)


class Desk:
    def __init__(self, setting: Setting, folder: Path) -> None:
        setting.staging.mend(folder)
        self.folder, self.last_seen, self.ended = folder, time.monotonic(), False
        self._setting, self._nodes, self._turns = setting, Nodes(folder), Turns()
        self.drafts = Drafts(setting, self._nodes, self._turns, folder)
        self._names = Names(setting, self._nodes)
        self._contents = Contents(setting, self._nodes, self.drafts)
        self._changes = Changes(setting, self._nodes, self.drafts)
        self._renaming = Renaming(setting, self._nodes, self.drafts, self._changes, self._turns)
        self._handles = {handle for node in self._nodes for handle in node.record.handles}
        self._running: set[asyncio.Task[Message | None]] = set()
        self._by_request: OrderedDict[int, asyncio.Task[Message | None]] = OrderedDict()

    @property
    def is_idle(self) -> bool:
        return not (self._running or self.drafts.pending or self.drafts.is_aborting)

    async def answer(self, request: messages.Operation, descriptors: Sequence[Descriptor]) -> Message | None:
        """The work goes on if the server dies, and its successor gets the same answer."""
        number = request.request if isinstance(request, messages.Make | messages.Rename) else 0
        if not (task := self._by_request.get(number)):
            self._running.add(task := asyncio.ensure_future(self._answer(request, descriptors)))
            task.add_done_callback(self._finished)
            if number:
                self._by_request[number] = task
                if len(self._by_request) > _REMEMBERED:
                    self._by_request.popitem(last=False)
        return await asyncio.shield(task)

    def tidy(self) -> None:
        with contextlib.suppress(OSError):
            self._setting.staging.mend(self.folder)
            self._nodes.journal.catch_up()

    def end(self) -> None:
        """The mount is gone. What it never closed was never promised."""
        self.ended = True
        if not self._running:
            for node in list(self._nodes.drafted):
                if not node.record.pending:
                    self.drafts.drop(node)
                    self._nodes.disown(node)

    def close(self, remove: bool) -> None:
        for task in self._running:
            task.cancel()
        self.drafts.close()
        if remove:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _finished(self, task: "asyncio.Task[Message | None]") -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()  # seen, even if the server has left

    async def _answer(self, request: messages.Operation, descriptors: Sequence[Descriptor]) -> Message | None:
        async def attempt() -> Message | None:
            nonlocal request
            if isinstance(asked := request, messages.Rename):
                request = replace(asked, again=True)
            self._admit(asked)
            return await self._on_contents(asked, descriptors)

        async def note() -> None:
            self._nodes.journal.catch_up()

        try:
            await self._setting.filler.cache.loaded()
            reply = await self._setting.staging.outlast(attempt, self.folder)
            if isinstance(request, messages.Open | messages.Make):
                self._handles.add(request.handle)
            if not isinstance(request, _ONLY_ASKING):
                await self._setting.staging.outlast(note, self.folder)
            return reply
        except Refusal as refusal:
            return messages.Refused(refusal.errno)
        except OSError as error:
            log.warning("the staging area is failing: %s", error)
            return messages.Refused(errno.ENOSPC if error.errno in FULL else errno.EIO)

    def _admit(self, request: messages.Operation) -> None:
        match request:
            case messages.Release(_, handle):
                self._handles.discard(handle)
            case messages.Open(handle=handle) | messages.Make(handle=handle) if handle not in self._handles:
                if len(self._handles) >= MAX_HANDLES:
                    raise Refusal(errno.ENFILE)
                if len(self._nodes.drafted) >= MAX_DRAFTS and (isinstance(request, messages.Make) or request.writes):
                    raise OSError(errno.EMFILE, f"{MAX_DRAFTS} files are being written or uploaded")

    async def _on_contents(self, request: messages.Operation, descriptors: Sequence[Descriptor]) -> Message | None:
        nodes, contents = self._nodes, self._contents
        match request:
            case messages.Write(node, offset, length, data):
                if length and len(descriptors) != 1:
                    raise BadInput("a write must bring its bytes")
                await contents.write(nodes[node], offset, FilePart(descriptors[0], 0, length) if length else data)
            case messages.Read(node, offset, length):
                return await contents.read(nodes[node], offset, length)
            case messages.Open(node, handle, writes, truncates):
                return await contents.open(nodes[node], handle, writes, truncates)
            case messages.Flush(node, is_sync):
                await contents.flush(nodes[node], is_sync)
            case messages.Release(node, handle) if nodes[node].is_directory:
                self._names.close_listing(handle)
            case messages.Release(node, handle):
                await contents.release(nodes[node], handle)
            case messages.ReadLink(node):
                return await contents.read_link(nodes[node])
            case messages.Change():
                return await self._change(request)
            case messages.AskSpace():
                return messages.Space(self._setting.staging.size, self._setting.staging.free)
            case _:
                return await self._on_names(request)
        return None

    async def _on_names(self, request: messages.Operation) -> Message | None:
        nodes = self._nodes
        match request:
            case messages.Stat(node):
                return nodes[node].attributes()
            case messages.AskPath(node):
                return messages.Bytes(nodes[node].record.path.encode())
            case messages.Forget(lookups):
                for node, count in lookups:
                    nodes[node].lookups -= count
                    nodes.drop_if_unused(nodes[node])
                return None
            case messages.Rename():
                await self._renaming.rename(request)
                return None
        async with self._turns.shared():
            match request:
                case messages.Find(parent, name):
                    if not (found := await self._names.find(path_in(nodes[parent], name))):
                        raise Refusal(errno.ENOENT)
                    return found.told()
                case messages.Make():
                    return (await self._changes.make(request)).told()
                case messages.Remove(parent, name, is_directory):
                    remove = self._changes.remove_directory if is_directory else self._changes.remove_file
                    await remove(nodes[parent], name)
                case messages.ReadDirectory(node, handle, position):
                    return messages.Children(await self._names.page(nodes[node], handle, position))
        return None

    async def _change(self, request: messages.Change) -> messages.Attributes:
        node = self._nodes[request.node]
        if request.size is not None:
            await self._contents.truncate(node, request.size)
        if request.mode is not None or request.mtime_ns is not None:
            async with self._turns.shared():
                await self._changes.describe(node, request.mode, request.mtime_ns)
        if request.size is not None and not request.is_open:
            try:
                await self._contents.flush(node, is_sync=False)
            finally:
                await self._contents.leave_to_the_worker(node)
        return node.attributes()
