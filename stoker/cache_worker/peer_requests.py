"""What this worker does for the others. They have proved that they belong to its runtime, and are trusted."""

import asyncio
from collections.abc import Callable, Mapping

from stoker.api.errors import NotFound
from stoker.cache_worker.dataset import Dataset
from stoker.cache_worker.filling.gate import Urgency
from stoker.cache_worker.tiers.payload import FilePart
from stoker.protocol import peer_messages as messages
from stoker.protocol.cache_files import block_length
from stoker.protocol.channel import Message, Parcel, refuse
from stoker.protocol.descriptor import Descriptor

_LAG_SECONDS = 2
"""Workers hear of a change in their configuration at slightly different times."""


async def answer_peer(datasets: Mapping[str, Dataset], parcel: Parcel) -> Parcel | Message | None:
    request = parcel.message
    if isinstance(request, messages.Ping):
        return None
    return await (_answer(datasets, request) if isinstance(request, messages.OfDataset) else refuse(parcel))


async def _answer(datasets: Mapping[str, Dataset], request: messages.OfDataset) -> Parcel | Message:
    if isinstance(request, messages.Exchange) and request.lead:
        await _briefly_until(
            lambda: request.uid in datasets and datasets[request.uid].config.generation == request.generation
        )
    if not (dataset := datasets.get(request.uid)):
        raise NotFound("the worker does not have the Dataset")
    match request:
        case messages.Get():
            return await _get(dataset, request)
        case messages.Keep(_, file, block, holder, fill):
            if fill:
                dataset.note_use()
                await dataset.filler.own(file, block, Urgency.PRELOAD)
            return messages.Kept(await dataset.filler.keep(file, block, dataset.filler.share.roster.named(holder)))
        case messages.Exchange():
            return await dataset.leadership.answer(request)
        case messages.AskSnapshot(_, snapshot, question):
            if snapshot not in dataset.series.snapshots:
                raise NotFound(f"the worker has no snapshot {snapshot}")
            return await dataset.series.snapshots[snapshot].answer(question)
        case messages.Free(_, path):
            return messages.Evictions(await dataset.free(path))


async def _get(dataset: Dataset, request: messages.Get) -> Parcel | Message:
    file, block, filler = request.file, request.block, dataset.filler
    if request.fill and (early := await filler.before_the_ledger(file, block)):
        return Parcel(messages.Extent(0, block_length(file.stored.size, block)), [early])
    await dataset.cache.loaded()
    part = dataset.cache.open(file, block, touch=request.fill)
    if request.fill:
        dataset.note_use()
        if not part:
            found = await filler.own(file, block, Urgency(request.urgency))
            if not isinstance(found, Descriptor) and not (part := dataset.cache.open(file, block)):
                found = await filler.past_the_cache(file, block)
            if isinstance(found, Descriptor):
                part = FilePart(found, 0, block_length(file.stored.size, block))
        await filler.keep(file, block)
    if not part:
        return messages.Absent(filler.share.roster.born)
    return Parcel(messages.Extent(part.offset, part.length), [part.file])


async def _briefly_until(condition: Callable[[], bool]) -> None:
    for _ in range(_LAG_SECONDS * 20):
        if condition():
            return
        await asyncio.sleep(0.05)
