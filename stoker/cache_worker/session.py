"""The worker's end of one mount's connection. What arrives after `Attach` comes from an untrusted server."""

import asyncio
import os
import socket
from collections.abc import Callable

import msgspec

from stoker.api.errors import BadInput, NotFound, StokerError, VersionGone
from stoker.api.objects import File
from stoker.cache_worker.dataset import Dataset
from stoker.cache_worker.errands import Errands
from stoker.cache_worker.filling.gate import Gate, Urgency
from stoker.cache_worker.loans import Loans
from stoker.cache_worker.preloading.destinations import fits_here
from stoker.cache_worker.preloading.window import Window
from stoker.cache_worker.preloading.windows import Windows
from stoker.cache_worker.snapshots.live import LiveNames
from stoker.cache_worker.snapshots.snapshot import Snapshot
from stoker.cache_worker.tiers.payload import Bytes, FilePart, in_memory
from stoker.catalog.names import prefix_of
from stoker.protocol import attributes
from stoker.protocol import worker_messages as messages
from stoker.protocol.cache_files import block_count, block_length
from stoker.protocol.channel import Channel, Message, Parcel, refuse
from stoker.protocol.descriptor import Descriptor
from stoker.protocol.quarantine import Quarantine
from stoker.protocol.status import Activity, Answer
from stoker.protocol.write_messages import Operation


class Session:
    dataset: Dataset
    names: Snapshot | LiveNames
    job: str
    asked_for: str
    reader: str
    writes_as = ""
    """The mount's id, if it may write."""

    def __init__(self, sock: socket.socket, find_dataset: Callable[[str], Dataset], quarantine: Quarantine) -> None:
        self._find_dataset = find_dataset
        self._errands: Errands | None = None
        self._evicted: list[bytes] = []
        self._has_server = False
        self._watch: asyncio.Task[None] | None = None
        self._channel = Channel(sock, messages.ToWorker, self._handle, quarantine)
        self._gate, self._loans = Gate(), Loans()
        self._channel.closed.add_done_callback(lambda _: self._closed())
        self._windows = Windows(self._open_window, lambda wanted: self._channel.notify(messages.Follow(wanted)))

    @property
    def preloading(self) -> bool:
        return bool(self._errands and self._errands.preloading)

    @property
    def pinned_bytes(self) -> int:
        return self._windows.pinned_bytes

    def evicted(self, object_id: bytes) -> None:
        if not self._has_server:
            return
        if not self._evicted:
            asyncio.get_running_loop().call_soon(self._send_evicted)
        self._evicted.append(object_id)

    def dismiss(self) -> None:
        self._channel.notify(messages.Evicted([], everything=True))
        self._channel.close()

    @property
    def _snapshot(self) -> Snapshot | None:
        """The one that the totals are of."""
        return self.names if isinstance(self.names, Snapshot) else self.dataset.series.current

    async def _handle(self, parcel: Parcel) -> Parcel | Message | None:
        message = parcel.message
        if not self._errands:  # so these two come from the keeper itself
            if isinstance(message, messages.Drain):
                desks = self._find_dataset(message.dataset).desks
                return messages.Drained(await desks.drain(message.mount, message.seconds, message.ended))
            return await self._attach(message) if isinstance(message, messages.Attach) else await refuse(parcel)
        if self._watch and self.writes_as and isinstance(message, Operation):
            return await self.dataset.desks.answer(self.writes_as, message, parcel.descriptors)
        if not self._watch and not isinstance(message, messages.Hello | messages.Hold):  # else none could dismiss it
            await refuse(parcel)
        match message:
            case messages.Fetch():
                return await self._fetch(message)
            case messages.Reading():
                file = await self._reading(message)
                self.dataset.streams.reading(file, message.block)
                self.dataset.cache.find(file, message.block)  # counts as a use
                self.dataset.streams.want(file, message.block)
            case messages.Opened(ids, closed, tally):
                if tally:
                    self.dataset.books(self.asked_for).enter(tally, self.reader)
                for object_id in ids:
                    self.dataset.cache.touch(object_id)
                self._windows.heard(ids, closed)
            case messages.Lookup(path):
                return messages.Found(await self.names.lookup(path))
            case messages.ListDir(path, after, skip):
                return messages.Listing(await self.names.list_dir(path, after, skip))
            case messages.Hello(protocol):
                return self._hello(protocol)
            case messages.Hold():
                self._enter()
            case messages.AskStatus():
                tiers = self.dataset.cache.tiers
                size, used = sum(tier.size for tier in tiers), sum(tier.used for tier in tiers)
                status = self.dataset.status(self._snapshot)
                status.name, status.live, status.jobs = self.asked_for, isinstance(self.names, LiveNames), []
                status.activity = {self.asked_for: self._own_activity()}
                return messages.Status(status, size, used, os.getpid())
            case messages.Attribute(path, name):
                try:
                    answer = await self._attribute(self._errands, path, name)
                except StokerError as error:
                    answer = Answer(done=True, problem=str(error))
                return messages.Value(msgspec.json.encode(answer) if answer else None)
            case _:
                await refuse(parcel)
        return None

    async def _attach(self, attach: messages.Attach) -> messages.Attached:
        _check_protocol(attach.protocol)
        dataset = self._find_dataset(attach.dataset)
        self.names = await dataset.names(attach.snapshot, attach.job, attach.resumes)
        self.dataset, self.job = dataset, attach.job
        self.asked_for, self.reader = attach.dataset, attach.reader
        config, is_guest = dataset.config, attach.dataset != dataset.config.name
        # Also once no source is writable any more, so that a mount from before can still read.
        self.writes_as = attach.mount if self.names is dataset.live and not is_guest else ""
        self._errands = Errands(dataset, self.names, is_guest)
        writable = bool(self.writes_as) and config.writable
        directories = [shelf.directory for shelf in dataset.cache.shelves]
        return messages.Attached(self.names.id, directories, config.rank, writable, config.writable)

    def _hello(self, protocol: int) -> messages.Serving:
        _check_protocol(protocol)
        self._enter()
        self._has_server = True
        valid_seconds = self.names.valid_seconds if isinstance(self.names, LiveNames) else None
        return messages.Serving(self.names.id, valid_seconds, bool(self.dataset.filler.ranges))

    def _enter(self) -> None:
        if self._find_dataset(self.asked_for) is not self.dataset:
            raise NotFound(f"the Dataset {self.asked_for} was deleted")
        self.dataset.mounts.add(self)
        self.dataset.note_use()
        self._watch = self._watch or asyncio.ensure_future(self._look_after())

    async def _reading(self, request: messages.Fetch | messages.Reading) -> File:
        """Sizes and versions come from the catalog, never from the server."""
        file = await self.names.file(request.path, request.id)
        if not file or file.id != request.id:
            raise VersionGone(f"{request.path} is no longer the version that was opened")
        if request.block >= block_count(file.stored.size):
            raise BadInput(f"{request.path} has no block {request.block}")
        self._windows.reading(file)
        return file

    async def _fetch(self, request: messages.Fetch) -> Parcel | messages.Located:
        file, block, filler = await self._reading(request), request.block, self.dataset.filler
        length, self._gate.width = block_length(file.stored.size, block), filler.processes
        books = self.dataset.books(self.asked_for)
        within, wanted = request.span or (0, length)
        if within + wanted > length or not wanted:
            raise BadInput(f"block {block} of {request.path} has no such bytes")
        try:
            # What one mount asks beyond the worker's whole budget waits here, and not in front of other mounts.
            if request.span:
                async with self._gate.passage(Urgency.DEMAND, wanted):
                    if data := await filler.alone(file, block, within, wanted):
                        books.read("source", wanted)
                        return Parcel(messages.Alone(), [self._loans.lend(await in_memory(Bytes(data)), wanted)])
            self.dataset.streams.reading(file, block)
            books.read(books.origin(file, block), 0 if request.in_memory else length)  # that is a second try
            async with self._gate.passage(Urgency.DEMAND, length):
                if request.in_memory:
                    copy = await self._copy_in_memory(file, block)
                else:
                    self.dataset.note_miss(self._snapshot, file, length)
                    if not isinstance(found := await filler.get(file, block, Urgency.DEMAND), Descriptor):
                        return found
                    copy = await in_memory(FilePart(found, 0, length))  # other mounts may have waited for it too
        except VersionGone:
            self.dataset.live.doubt(request.path)  # the kernel looks the name up again, and repeats an open
            raise
        return Parcel(messages.InMemory(), [self._loans.lend(copy, length)])

    async def _copy_in_memory(self, file: File, block: int) -> Descriptor:
        """For a server that cannot open the cache's file, or read it."""
        if part := self.dataset.cache.open(file, block):
            try:
                return await in_memory(part)
            except OSError:
                pass
        return await self.dataset.filler.past_the_cache(file, block)

    async def _attribute(self, errands: Errands, path: str, name: bytes) -> Answer | None:
        kind, _, arguments = name.removeprefix(attributes.PREFIX.encode()).partition(b".")
        match f"{attributes.PREFIX}{kind.decode('latin-1')}.":
            case attributes.ORDER:
                self._windows.announce(path, arguments)
            case attributes.ORDER_END:
                self._windows.end(arguments)
            case attributes.ORDER_STATE:
                return self._windows.progress(arguments)
            case _:
                return await errands.answer(path, name.decode("latin-1"))
        return None

    def _own_activity(self) -> Activity:
        """Without the other pods' waits, or even their names."""
        activity = self.dataset.books(self.asked_for).activity
        return msgspec.structs.replace(activity, waits={self.reader: activity.waits.get(self.reader, {})})

    def _open_window(self, directory: str) -> Window:
        def fits() -> bool:
            info = self._snapshot and self._snapshot.info
            return bool(info and info.sealed and fits_here(self.dataset.filler, info.files, info.total_bytes))

        return Window(self.dataset.filler, self.names, prefix_of(directory), fits)

    async def _look_after(self) -> None:
        assert self._errands
        unannounced = self.names if isinstance(self.names, Snapshot) else None
        while True:
            if unannounced and unannounced.sealed.is_set():
                self._channel.notify(messages.Sealed(unannounced.id))
                unannounced = None
            self._errands.tidy()
            self._windows.tidy()
            self._loans.tidy()
            await asyncio.sleep(0.1 if unannounced else 1)

    def _send_evicted(self) -> None:
        ids, self._evicted = self._evicted, []
        for start in range(0, len(ids), messages.MAX_IDS):
            self._channel.notify(messages.Evicted(ids[start : start + messages.MAX_IDS]))

    def _closed(self) -> None:
        self._loans.tidy(0)
        if self._watch:
            self._watch.cancel()
        if self._errands:
            self._errands.close()
            self._windows.close()
            self.dataset.mounts.discard(self)


def _check_protocol(theirs: int) -> None:
    if theirs != messages.PROTOCOL:
        raise StokerError(f"the worker speaks protocol {messages.PROTOCOL}, not {theirs}")
