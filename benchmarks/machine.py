"""What a run needs from the machine, and what the machine is."""

import ctypes
import mmap
import os
import platform
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.failure import RunFailed
from stoker.api.quantities import format_size

_CLONE_NEWNS = 0x20000


@dataclass(frozen=True)
class MountEntry:
    path: Path
    file_system: str


@contextmanager
def tidy_exit(program: str) -> Iterator[None]:
    """Lets a failure or a signal unwind the run, so that it cleans up, and then ends it with one line."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _interrupt_once)
    try:
        yield
    except (RunFailed, subprocess.TimeoutExpired) as error:
        sys.exit(f"{program}: {error}")
    except KeyboardInterrupt:
        print(f"\n{program}: interrupted", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


def _interrupt_once(*_: object) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def prepare_for_mounts() -> None:
    """Checks for FUSE. As root, also makes this process's mounts private, so that none can hang another program."""
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        raise RunFailed("this needs Linux and access to /dev/fuse (in Docker: --device /dev/fuse --cap-add SYS_ADMIN)")
    if os.geteuid() != 0:
        if not shutil.which("fusermount3"):
            raise RunFailed("fusermount3 is missing: install the fuse3 package")
        return
    if ctypes.CDLL(None).unshare(_CLONE_NEWNS) != 0:
        raise RunFailed("root may not mount here (in Docker: --cap-add SYS_ADMIN)")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True, timeout=10)


@contextmanager
def scratch_folder(needed_bytes: int) -> Iterator[Path]:
    free = shutil.disk_usage(parent := tempfile.gettempdir()).free
    if free < needed_bytes:
        raise RunFailed(f"{parent} has {format_size(free)} free, not {format_size(needed_bytes)}: set TMPDIR")
    with tempfile.TemporaryDirectory(prefix="stoker-benchmark-") as folder:
        yield Path(folder).resolve()


def touch_memory(size: int) -> None:
    """Uses free memory once. In a virtual machine the first use of a page can cost five times as much as the next."""
    size = min(size, os.sysconf("SC_AVPHYS_PAGES") * mmap.PAGESIZE // 4)
    mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()


def free_addresses(count: int) -> list[str]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in held]


def mount_table() -> list[MountEntry]:
    entries = []
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines():
        path = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), line.split(" ")[4])
        entries.append(MountEntry(Path(path), line.partition(" - ")[2].split(" ")[0]))
    return entries


def describe_machine() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    scratch = Path(tempfile.gettempdir()).resolve()
    holding = [entry for entry in reversed(mount_table()) if scratch.is_relative_to(entry.path)]
    disk = max(holding, key=lambda entry: len(entry.path.parts))
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{format_size(memory)} of memory, Linux {platform.release()}, {disk.file_system}, "
        f"Python {platform.python_version()}, {'as root' if os.geteuid() == 0 else 'as an ordinary user'}"
    )
