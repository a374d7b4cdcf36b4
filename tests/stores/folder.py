"""A local folder, with the fakes' way of putting objects in."""

import itertools
import os

from stoker.api.source_config import SourceConfig

_seconds = itertools.count(1_700_000_000)


class Folder:
    def __init__(self, path, uri=None):
        self.path = path
        self.uri = uri or str(path)

    def config(self, root="", **changes):
        return SourceConfig(**{"uri": f"{self.uri}/{root}", "trusted": True, **changes})

    def put(self, key, data=b"", *, encoding=None):
        file = self.path / key
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
        os.utime(file, (0, next(_seconds)))  # two writes can fall within one tick of the kernel's clock

    def delete(self, key):
        (self.path / key).unlink()
