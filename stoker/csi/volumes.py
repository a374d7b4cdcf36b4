"""Publishes the two volumes that a pod has for each Dataset, in either order and any number of times.

The first to arrive asks the worker and fixes the snapshot. The data volume is the FUSE mount, with its keeper.
The control volume is a bind of a directory that belongs to the plugin, so the keeper can listen there before that
volume exists. No path under a FUSE mount is ever touched here: with no server, that would hang.
"""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from stoker.api.errors import BadInput
from stoker.api.names import VolumeRole
from stoker.csi.node import Node
from stoker.csi.owners import ReadMetadata, job_of
from stoker.csi.records import MountRecord, Records
from stoker.csi.volume_request import VolumeRequest
from stoker.fuse_sidecar.keeper import Keeper
from stoker.fuse_sidecar.mounting import bind_read_only, is_mounted, unmount
from stoker.protocol.control_dir import cache_dir
from stoker.protocol.worker_messages import Attach

log = logging.getLogger(__name__)


class Volumes:
    def __init__(self, node: Node, disk: Records, read_metadata: ReadMetadata) -> None:
        self._read_metadata = read_metadata
        self._node = node
        self._disk = disk
        self._records: dict[str, MountRecord] = {}
        self._keepers: dict[str, Keeper] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def recover(self) -> None:
        """Listen again for the mounts of an earlier plugin; their servers bring the descriptors back."""
        for key, record in self._disk.load().items():
            mounted = [role for role, target in record.targets.items() if is_mounted(Path(target))]
            if not mounted:
                self._disk.remove(key)
                continue
            self._records[key] = record
            if VolumeRole.DATA in mounted:
                self._keepers[key] = self._new_keeper(key)
                self._keepers[key].listen()

    def close(self) -> None:
        """Leaves the mounts to their servers."""
        for key in list(self._keepers):
            self._keepers.pop(key).close()

    async def publish(self, request: VolumeRequest) -> None:
        key, target = request.key, request.target
        async with self._locks.setdefault(key, asyncio.Lock()):
            record = self._records.get(key) or await self._new_record(request)
            if record.targets.setdefault(request.role, str(target)) != str(target):
                raise BadInput(f"the pod already has a {request.role} volume for Dataset {request.dataset}")
            self._disk.save(key, record)
            self._records[key] = record
            try:
                await (self._mount_data if request.role is VolumeRole.DATA else self._bind_control)(key, target)
            except BaseException:
                # Also when kubelet gave up on the call: what is mounted must be whole, as a repeat trusts it.
                self._withdraw(key, target)
                raise
        log.info("Published the %s volume of %s for %s", request.role, record.dataset, record.reader)

    async def unpublish(self, target: Path) -> None:
        key = next((key for key, record in self._records.items() if str(target) in record.targets.values()), None)
        if key is None:
            _clear(target)
            return
        async with self._locks.setdefault(key, asyncio.Lock()):
            self._withdraw(key, target)

    async def _new_record(self, request: VolumeRequest) -> MountRecord:
        dataset, reader = f"{request.namespace}/{request.dataset}", f"{request.namespace}/{request.pod}"
        # A mount that names its snapshot must not decide that of its job's other mounts.
        job = (
            ""
            if request.snapshot
            else await job_of(self._read_metadata, request.namespace, request.pod, request.pod_uid)
        )
        attach = Attach(dataset=dataset, snapshot=request.snapshot, job=job, reader=reader)
        socket, attached = await self._node.find_worker(attach)
        return MountRecord(
            dataset=dataset,
            snapshot=attached.snapshot,
            job=job,
            reader=reader,
            worker_socket=str(socket),
            cache_dirs=list(attached.cache_dirs),
        )

    def _new_keeper(self, key: str) -> Keeper:
        record = self._records[key]
        attach = Attach(dataset=record.dataset, snapshot=record.snapshot, job=record.job, reader=record.reader)
        return Keeper(self._disk.control_dir(key), Path(record.worker_socket), attach)

    async def _mount_data(self, key: str, target: Path) -> None:
        if key in self._keepers and is_mounted(target):
            return
        self._close_keeper(key)
        unmount(target)
        target.mkdir(exist_ok=True)
        keeper = self._keepers[key] = self._new_keeper(key)
        await keeper.mount(target, allow_other=True)
        keeper.listen()

    async def _bind_control(self, key: str, target: Path) -> None:
        control_dir = self._disk.control_dir(key)
        if not is_mounted(target):
            target.mkdir(exist_ok=True)
            bind_read_only(control_dir, target)
        for index, on_node in enumerate(self._records[key].cache_dirs):
            if not is_mounted(cache_dir(target, index)):
                cache_dir(control_dir, index).mkdir(parents=True, exist_ok=True)
                bind_read_only(self._node.path(on_node), cache_dir(target, index))

    def _withdraw(self, key: str, target: Path) -> None:
        record = self._records.get(key)
        if record and record.targets.get(VolumeRole.DATA) == str(target):
            self._close_keeper(key)
        _clear(target)
        if record is None:
            return
        record.targets = {role: path for role, path in record.targets.items() if path != str(target)}
        if record.targets:
            self._disk.save(key, record)
        else:
            del self._records[key]
            self._disk.remove(key)

    def _close_keeper(self, key: str) -> None:
        if keeper := self._keepers.pop(key, None):
            keeper.close()


def _clear(target: Path) -> None:
    unmount(target)
    with suppress(FileNotFoundError):
        target.rmdir()
