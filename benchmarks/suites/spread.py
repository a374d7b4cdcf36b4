"""Data that fits no single node, but three together."""

from benchmarks.generated import Collection, images
from benchmarks.options import Options
from benchmarks.passes import THREADS, shuffled_epoch
from benchmarks.report import Figure, Result, Row, Target
from benchmarks.workers import workers

_NODES = 3
_TIMES_ONE_CACHE = 2.5


def run(options: Options) -> Result:
    data = images(options.cache_files)
    (first, second), (first_apart, second_apart) = (_requests(data, options, joined) for joined in (True, False))
    rows = [
        Row("store, epoch 1", first, first_apart),
        Row("store, epoch 2", second, second_apart, Target("exactly", Figure(0, "requests"))),
    ]
    method = (
        f"Two epochs over {data.count:,} files of 100-200 kB, {_TIMES_ONE_CACHE} times one node's cache. Each is "
        f"shuffled anew and divided among {THREADS} readers on {_NODES} nodes."
    )
    return Result(name="spread", method=method, peer="Separate caches", rows=rows, notes=[])


def _requests(data: Collection, options: Options, joined: bool) -> list[Figure]:
    size, requests = int(data.total_bytes() / _TIMES_ONE_CACHE), []
    with workers(data, options, _NODES * size, joined=joined) as cache:
        mounts = cache.start([size] * _NODES)
        for seed in range(2):
            shuffled_epoch(data, mounts, seed)
            requests.append(Figure(cache.store.take_counts().requests, "requests"))
    return requests
