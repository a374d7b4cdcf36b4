"""A sampler for PyTorch that has files fetched just before they are read. It does not import torch."""

import contextlib
import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar, cast

from stoker.client.background import BackgroundOrder
from stoker.client.order import Locator

T = TypeVar("T")
Paths = Sequence[Any] | Callable[[Any], Any]

log = logging.getLogger(__name__)

_FIRST_AHEAD = 256
_MOST_AHEAD = 4096
_GROWTH = 3
"""The lead grows by this many paths for each one given out, so that the first batch does not wait for all of it."""
_PATH_TYPES = (str, bytes, os.PathLike)


class PrefetchSampler(Generic[T]):
    """Yields what `sampler` yields, and tells the Stoker mounts that hold the files what comes next.

    `sampler` gives indices, or lists of them. `paths` is a sequence or a function that gives for each index a path, a
    tuple that starts with one (as in `ImageFolder.samples`), or a list of paths. All other attributes, such as
    `set_epoch`, are the wrapped sampler's.
    """

    # There is no `sampler` of its own: frameworks look for a batch sampler's under that name.
    __slots__ = ("__weakref__", "_prefetch_epoch", "_prefetch_paths", "_prefetch_sampler")

    def __init__(self, sampler: Iterable[T], paths: Paths) -> None:
        if not (hasattr(sampler, "__iter__") or hasattr(sampler, "__getitem__")):
            raise TypeError(f"sampler must be iterable, and {type(sampler).__name__} is not")
        if isinstance(paths, _PATH_TYPES) or not (callable(paths) or hasattr(paths, "__getitem__")):
            raise TypeError(f"paths must be a sequence or a function with each index's path: {type(paths).__name__}")
        self._prefetch_sampler, self._prefetch_paths = sampler, paths
        self._prefetch_epoch: _Epoch[T] | None = None

    def __iter__(self) -> Iterator[T]:
        # Samplers draw random numbers in `iter` or at the first `next`. Both happen when they would without this one.
        return self._prefetch(iter(self._prefetch_sampler))

    def __len__(self) -> int:
        return len(cast(Sized, self._prefetch_sampler))

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_prefetch_")):
            raise AttributeError(name)
        return getattr(self._prefetch_sampler, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith(("__", "_prefetch_")):
            super().__setattr__(name, value)
        else:
            setattr(self._prefetch_sampler, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._prefetch_sampler, self._prefetch_paths)

    def _prefetch(self, items: Iterator[T]) -> Iterator[T]:
        if self._prefetch_epoch:
            self._prefetch_epoch.end()
        length = None
        with contextlib.suppress(Exception):
            length = len(self)
        epoch = self._prefetch_epoch = _Epoch(items, length, self._prefetch_paths)
        try:
            yield from epoch.run()
        finally:
            if not epoch.is_given_out:  # otherwise the loaders have yet to read the last batches
                epoch.end()


class _Epoch(Generic[T]):
    def __init__(self, items: Iterator[T], length: int | None, paths: Paths) -> None:
        self._items, self._length, self._paths = items, length, paths
        self._locator = Locator()
        self._streams: dict[bytes, BackgroundOrder] = {}
        self._queue: deque[tuple[T, list[BackgroundOrder]]] = deque()
        """Each item with the stream of each of its paths."""
        self._drawn = self._lead = 0
        self._stop: Exception | None = None
        self._ended = self._warned = False

    @property
    def is_given_out(self) -> bool:
        return not self._queue and (isinstance(self._stop, StopIteration) or self._drawn == self._length)

    def run(self) -> Iterator[T]:
        wanted = _FIRST_AHEAD
        while self._queue or self._draw():
            item, streams = self._queue.popleft()
            self._lead -= len(streams) or 1
            # Past its length a sampler may draw numbers for the next epoch, which an early stop would not have.
            while self._streams and not self._ended and self._lead < wanted and self._drawn != self._length:
                if not self._draw():
                    break
            wanted = min(wanted + _GROWTH * len(streams), _MOST_AHEAD)
            for stream in streams:
                stream.hand()
            for stream in self._streams.values():
                stream.send_if_due()
            yield item
        if self._stop and not isinstance(self._stop, StopIteration):
            raise self._stop

    def end(self) -> None:
        self._ended = True
        for stream in self._streams.values():
            stream.end()

    def _draw(self) -> bool:
        if self._stop:
            return False
        try:
            item = next(self._items)
        except Exception as error:  # the consumer gets it in its turn
            self._stop = error
            return False
        if type(item) is list:
            item = cast(T, list(cast(list[Any], item)))  # a batch sampler may fill the same list again
        streams = [] if self._ended else self._announce(item)
        self._queue.append((item, streams))
        self._drawn += 1
        self._lead += len(streams) or 1
        return True

    def _announce(self, item: T) -> list[BackgroundOrder]:
        streams = []
        try:
            for path in _paths_of(item, self._paths):
                if found := self._locator.locate(os.fsencode(path)):
                    if found.root not in self._streams:
                        self._streams[found.root] = BackgroundOrder(found.root)
                    streams.append(self._streams[found.root])
                    streams[-1].add(found.path)
        except Exception as error:
            if not self._warned:
                log.warning("no path for sample %.80r, so it is not prefetched: %r", item, error)
            self._warned = True
        return streams


def _paths_of(item: Any, paths: Paths) -> Iterator[Any]:
    if hasattr(item, "tolist"):  # a tensor, an array or one of their scalars
        item = item.tolist()
    is_batch = isinstance(item, list | range) or (isinstance(item, tuple) and not callable(paths))
    for index in item if is_batch else [item]:
        entry = paths(index) if callable(paths) else paths[index]
        if isinstance(entry, list):
            yield from (each for each in entry if isinstance(each, _PATH_TYPES))
        elif entry is not None:
            yield entry[0] if isinstance(entry, tuple) else entry
