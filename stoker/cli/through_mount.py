"""Asking a mount about itself. It takes no socket, network or privilege, so it works in any pod that has the data."""

import errno
import os
from pathlib import Path
from typing import TypeVar

import msgspec

from stoker.api.errors import BadInput, StokerError

T = TypeVar("T")


def ask(path: Path, attribute: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(os.getxattr(path.expanduser(), attribute), type=kind)
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.ENOTSUP):
            raise BadInput(f"{path} is not in a Stoker mount") from None
        if error.errno == errno.EIO:
            raise StokerError(f"the mount at {path} got no answer from its worker; its log says why") from None
        raise BadInput(f"{path}: {error.strerror}") from None
