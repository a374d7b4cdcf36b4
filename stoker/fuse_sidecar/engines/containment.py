"""Makes a failure in one of pyfuse3's handlers fail only its request."""

import functools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

import pyfuse3

from stoker.fuse_sidecar.filesystem import errno_for

P = ParamSpec("P")
T = TypeVar("T")


def contained(handler: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Any exception but `FUSEError` would end pyfuse3's main loop."""

    @functools.wraps(handler)
    async def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        operations: Any = args[0]
        stopwatch = operations._fs.meter.wait(handler.__name__.upper())  # a hit too, for the moment that it takes
        try:
            return await handler(*args, **kwargs)
        except Exception as error:
            raise pyfuse3.FUSEError(errno_for(error, handler.__name__.upper())) from None
        finally:
            if stopwatch:
                stopwatch.end()

    return wrapper
