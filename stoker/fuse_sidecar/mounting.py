"""Making and removing mounts. Only `is_dead` looks inside one: with no server, that would hang."""

import contextlib
import ctypes
import errno
import os
import re
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from stoker.api.errors import StokerError
from stoker.fuse_sidecar.kernel import READ_AHEAD
from stoker.protocol.descriptor import Descriptor

FS_TYPE = "fuse.stoker"
_DEVICE = "/dev/fuse"
_READ_ONLY, _NOSUID_NODEV, _REMOUNT, _NOATIME, _BIND = 1, 6, 32, 1024, 4096
_DETACH, _NOFOLLOW = 2, 8
_NOT_MOUNTED = (errno.EINVAL, errno.ENOENT)
_libc = ctypes.CDLL(None, use_errno=True)


class Mount(NamedTuple):
    device: str
    fs_type: str


def mount_at(path: Path) -> Mount | None:
    """The topmost mount at exactly this path."""
    wanted, found = os.fsencode(path.parent.resolve() / path.name), None
    for line in Path("/proc/self/mountinfo").read_bytes().split(b"\n")[:-1]:
        fields = line.split(b" ")
        if re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), fields[4]) == wanted:
            found = Mount(fields[2].decode(), fields[fields.index(b"-", 6) + 1].decode())
    return found


def is_mounted(path: Path) -> bool:
    return mount_at(path) is not None


def is_dead(mountpoint: Path) -> bool:
    """It waits for the server, if the mount has any holder."""
    try:
        os.statvfs(mountpoint)
    except OSError as error:
        return error.errno in (errno.ENOTCONN, errno.ECONNABORTED)
    return False


def check_device() -> None:
    if not os.path.exists(_DEVICE):
        raise StokerError(f"{_DEVICE} is missing: run `modprobe fuse`, or give the container the device")
    _open_device()


def mount_fuse(target: Path, allow_other: bool, writable: bool = False, check_modes: bool = True) -> Descriptor:
    """Returns the descriptor on which INIT is waiting."""
    options = ["default_permissions"] * check_modes + ["allow_other"] * allow_other
    if os.geteuid():
        return _mount_as_user(target, ",".join(["rw" if writable else "ro", *options]))
    device = _open_device()
    data = ",".join([f"fd={device.fd},rootmode=40000,user_id=0,group_id={os.getegid()}", *options])
    _mount("stoker", target, FS_TYPE, _NOSUID_NODEV | _NOATIME | (0 if writable else _READ_ONLY), data)
    return device


def widen_read_ahead(target: Path) -> None:
    """INIT can only narrow this mount's read-ahead. Widening it takes root and a writable /sys, and is optional."""
    if mount := mount_at(target):
        with contextlib.suppress(OSError):
            Path("/sys/class/bdi", mount.device, "read_ahead_kb").write_text(str(READ_AHEAD // 1024))


def bind_read_only(source: Path, target: Path) -> None:
    """A bind propagates to other mount namespaces as it is made, and a later remount does not follow it there.
    So this binds a bind that is read-only already."""
    staging = Path(tempfile.mkdtemp(prefix="stoker-bind-"))
    try:
        _mount(str(source), staging, "", _BIND)
        _mount("", staging, "", _BIND | _REMOUNT | _READ_ONLY | _NOSUID_NODEV)
        _mount(str(staging), target, "", _BIND)
    finally:
        unmount(staging)
        staging.rmdir()


def bind(source: Path, target: Path) -> None:
    """With the source's flags. If that is the root of a FUSE mount, its server is not asked anything."""
    _mount(str(source), target, "", _BIND)


def unmount(path: Path) -> None:
    """Detach the mount at `path`, if there is one, however busy or dead it is."""
    if os.geteuid():
        if is_mounted(path):
            _fusermount("-u", "-z", "--", str(path))
    elif _libc.umount2(os.fsencode(path), _DETACH | _NOFOLLOW) and ctypes.get_errno() not in _NOT_MOUNTED:
        _checked(-1, f"unmount {path}")


def remove_mount_point(path: Path) -> None:
    unmount(path)
    with contextlib.suppress(FileNotFoundError):
        path.rmdir()


def _open_device() -> Descriptor:
    try:
        return Descriptor(os.open(_DEVICE, os.O_RDWR))
    except OSError as error:
        raise StokerError(f"cannot open {_DEVICE}: {error.strerror}") from None


def _mount(source: str, target: Path, fs_type: str, flags: int, data: str = "") -> None:
    arguments = os.fsencode(source), os.fsencode(target), fs_type.encode(), ctypes.c_ulong(flags), data.encode()
    _checked(_libc.mount(*arguments), f"mount at {target}")


def _checked(result: int, action: str) -> int:
    if result < 0:
        raise StokerError(f"cannot {action}: {os.strerror(ctypes.get_errno())}")
    return result


def _mount_as_user(target: Path, options: str) -> Descriptor:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        options = f"nosuid,nodev,noatime,fsname=stoker,subtype=stoker,{options}"
        _fusermount("-o", options, "--", str(target), reply_to=theirs.fileno())
        return Descriptor(socket.recv_fds(ours, 1, 1)[1][0])


def _fusermount(*arguments: str, reply_to: int | None = None) -> None:
    try:
        done = subprocess.run(
            ["fusermount3", *arguments],
            env={**os.environ, "_FUSE_COMMFD": str(reply_to)},
            pass_fds=[] if reply_to is None else [reply_to],
            capture_output=True,
            text=True,
            timeout=30,
        )
    except FileNotFoundError:
        raise StokerError("fusermount3 is missing: install the fuse3 package") from None
    if done.returncode:
        raise StokerError(" ".join(done.stderr.split()))
