"""What a training job does to a mount, with every byte verified. It also runs in pods, so it needs only Python.

    load.py KIND:FOLDER...

Each has its own process, and prints a line of JSON after each round: its longest call, and its error if it had one.
"""

import contextlib
import ctypes
import json
import mmap
import os
import random
import signal
import sys
import time

MIB = 1 << 20
SIZES = {f"small/{number % 4}/{number:03}": 20_000 + 997 * number for number in range(160)}
SIZES |= {f"large/{number}": 9 * MIB + number for number in range(3)}
READERS = ("files", "held", "mapped", "listing")
_CHECKPOINTS = (3000, 200_000, 200_000, 9 * MIB)
_KEPT = 3


def content(key, size):
    return random.Random(key).randbytes(size)


def checkpoint(step):
    return b"%12d" % step + content(step, _CHECKPOINTS[step % len(_CHECKPOINTS)])


def is_checkpoint(data):
    return data[:12].strip().isdigit() and data == checkpoint(int(data[:12]))


class WrongBytes(Exception):
    pass


class Load:
    def __init__(self, folder, contents):
        self.folder, self.contents = folder, contents
        self.longest, self.step = 0, 0
        self.descriptors, self.mappings = {}, {}

    @contextlib.contextmanager
    def timed(self):
        started = time.monotonic()
        try:
            yield
        finally:
            self.longest = max(self.longest, time.monotonic() - started)

    def files(self):
        for key in random.sample([key for key in SIZES if key.startswith("small")], 5):
            with self.timed(), open(f"{self.folder}/{key}", "rb") as file:
                expect(file.read(), self.contents[key], key)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def held(self):
        key, fd, offset = self._somewhere()
        with self.timed():
            expect(os.pread(fd, 100_000, offset), self.contents[key][offset : offset + 100_000], key)
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)

    def mapped(self):
        key, fd, offset = self._somewhere()
        with self.timed():
            if key not in self.mappings:
                self.mappings[key] = mmap.mmap(fd, 0, prot=mmap.PROT_READ)
            expect(self.mappings[key][offset : offset + 100_000], self.contents[key][offset : offset + 100_000], key)
            self.mappings[key].madvise(mmap.MADV_DONTNEED)
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)

    def listing(self):
        prefix = f"small/{random.randrange(4)}/"
        with self.timed():
            fd = os.open(f"{self.folder}/{prefix}", os.O_RDONLY)
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(fd)
            found = {prefix + each.name: each.stat().st_size for each in os.scandir(f"{self.folder}/{prefix}")}
            expect(found, {key: size for key, size in SIZES.items() if key.startswith(prefix)}, prefix)
            expect(os.path.exists(f"{self.folder}/{prefix}absent{random.randrange(1000)}"), False, prefix)

    def checkpoints(self):
        self.step += 1
        data, path = checkpoint(self.step), f"{self.folder}/step-{self.step}"
        with self.timed():
            os.makedirs(self.folder, exist_ok=True)
            file = open(f"{path}.tmp", "wb")  # noqa: SIM115 - its close is timed apart
        with self.timed():
            file.write(data)
        with self.timed():
            file.close()
        with self.timed():
            os.replace(f"{path}.tmp", path)
        with self.timed(), open(path, "rb") as file:
            expect(file.read(), data, path)
        with self.timed():
            if self.step > _KEPT:
                os.unlink(f"{self.folder}/step-{self.step - _KEPT}")
        with self.timed():
            kept = {f"step-{step}" for step in range(max(self.step - _KEPT, 0) + 1, self.step + 1)}
            expect(set(os.listdir(self.folder)), kept, self.folder)

    def _somewhere(self):
        key = random.choice(["small/0/000", "large/0", "large/1", "large/2"])
        if key not in self.descriptors:
            with self.timed():
                self.descriptors[key] = os.open(f"{self.folder}/{key}", os.O_RDONLY)
        return key, self.descriptors[key], random.randrange(SIZES[key])


def expect(found, wanted, what):
    if found != wanted:
        raise WrongBytes(f"{what}: {str(found)[:200] if not isinstance(found, bytes) else len(found)}")


def report(name, longest, error):
    os.write(1, json.dumps({"load": name, "at": time.time(), "longest": longest, "error": error}).encode() + b"\n")


def run(name, contents):
    kind, _, folder = name.partition(":")
    load = Load(folder, contents)
    while True:
        load.longest, error = 0, ""
        try:
            getattr(load, kind)()
        except (OSError, WrongBytes) as failure:
            error = repr(failure)
        report(name, load.longest, error)
        time.sleep(random.uniform(0.2, 0.8))


def main():
    contents, children = {key: content(key, size) for key, size in SIZES.items()}, {}
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    for name in sys.argv[1:]:
        if not (pid := os.fork()):
            ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # ends with its parent
            random.seed()
            run(name, contents)
        children[pid] = name
    while children:
        pid, status = os.wait()
        report(children.pop(pid), 0, f"it ended with status {os.waitstatus_to_exitcode(status)}")


if __name__ == "__main__":
    main()
