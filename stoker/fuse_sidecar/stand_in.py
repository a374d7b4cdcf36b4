"""The few answers that a keeper gives the kernel in place of a server. They can block, and run in its quarantine."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from stoker.fuse_sidecar import callers, kernel, replay
from stoker.fuse_sidecar.kernel import IN_HEADER, OUT_HEADER, Op
from stoker.fuse_sidecar.nodes import ROOT
from stoker.protocol.descriptor import Descriptor
from stoker.protocol.keeper_messages import Connection

_BURST = 4096
_OF_THE_ROOT: dict[int, bytes] = {
    Op.GETATTR: kernel.ATTR_OUT.pack(0, ROOT, *[0] * 8, stat.S_IFDIR | 0o755, 1, *[0] * 5),  # valid for no time
    Op.STATFS: bytes(kernel.STATFS_OUT.size),
}


class HeldMount(NamedTuple):
    device: Descriptor
    state: Descriptor
    connection: Connection


def fail_calls(mount: HeldMount) -> None:
    device = mount.device.fd
    for _, unique in replay.unanswered(mount.state.fd, device) if mount.connection.replay else ():
        _answer(device, unique, None)
    for request in _requests(device):
        _answer(device, IN_HEADER.unpack_from(request)[2], None)


def let_containers_start(mount: HeldMount) -> None:
    """kubelet starts a pod's containers one at a time, and looks at their volumes. If it waited here, it would never
    get to the sidecar that it waits for. So it is shown a bare folder, and the other calls are put back."""
    device, has_others = mount.device.fd, False
    for request in _requests(device):
        _, opcode, unique, node_id = IN_HEADER.unpack_from(request)
        if callers.starts_containers(kernel.CALLER.unpack_from(request)[2]):
            _answer(device, unique, _OF_THE_ROOT.get(opcode) if node_id == ROOT else None)
        elif mount.connection.replay:
            replay.put_aside(mount.state.fd, device, request)
        else:
            has_others = True
    if has_others:
        kernel.resend(device)


def _requests(device: int) -> Iterator[bytes]:
    """Those that take an answer."""
    os.set_blocking(device, False)
    with contextlib.suppress(BlockingIOError):
        for _ in range(_BURST):
            request = os.read(device, kernel.MAX_READ + kernel.REQUEST_ROOM)
            if IN_HEADER.unpack_from(request)[1] not in (Op.FORGET, Op.BATCH_FORGET, Op.INTERRUPT):
                yield request


def _answer(device: int, unique: int, body: bytes | None) -> None:
    """With EIO, if there is no body."""
    kernel.send(
        device, OUT_HEADER.pack(OUT_HEADER.size + len(body or b""), 0 if body else -errno.EIO, unique), body or b""
    )
