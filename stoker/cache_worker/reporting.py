"""Fills in a Dataset's status with the figures of its cache and of a snapshot."""

from stoker.api.objects import LeftOut
from stoker.cache_worker.filling.filler import Filler
from stoker.cache_worker.snapshots.snapshot import Snapshot
from stoker.cache_worker.upkeep import Census
from stoker.protocol.status import DatasetStatus

_LEFT_OUT_SHOWN = 20
_KEY_SHOWN = 400


def of_cache(status: DatasetStatus, filler: Filler) -> None:
    shelves = filler.cache.shelves
    status.fetches, status.fetched_bytes = filler.fetches, filler.fetched_bytes
    status.peer_bytes = filler.peer_bytes
    status.cache_full = filler.cache.is_full
    status.damaged_files = sum(shelf.damaged for shelf in shelves)
    status.tier_bytes = [sum(shelf.charges) for shelf in shelves]
    status.evicted_files = sum(shelf.displaced_files for shelf in shelves)
    status.evicted_bytes = sum(shelf.displaced_bytes for shelf in shelves)


def of_snapshot(status: DatasetStatus, snapshot: Snapshot, census: Census) -> None:
    info = snapshot.info
    status.snapshot, status.sealed = snapshot.id, snapshot.sealed.is_set()
    status.files, status.total_bytes = info.files, info.total_bytes
    status.cached_files, status.cached_bytes, status.owned_bytes = census.files, census.bytes, census.owned_bytes
    if snapshot.is_here and snapshot.tree.summary.left_out:
        status.left_out_count = snapshot.tree.summary.left_out
        shown = snapshot.tree.left_out(_LEFT_OUT_SHOWN)
        status.left_out = [LeftOut(item.key[:_KEY_SHOWN], item.reason) for item in shown]
