"""The writable mounts of one dataset on this worker, and the uploads that they have left behind."""

import asyncio
import logging
import time
from collections.abc import Collection, Sequence

from stoker.api.errors import StokerError
from stoker.api.quantities import format_size
from stoker.cache_worker.writing.desk import Desk
from stoker.cache_worker.writing.setting import Setting
from stoker.protocol.channel import Message
from stoker.protocol.config import DatasetConfig
from stoker.protocol.descriptor import Descriptor
from stoker.protocol.status import DatasetStatus
from stoker.protocol.write_messages import Operation

log = logging.getLogger(__name__)

ABANDONED_SECONDS = 600
"""A mount whose server stays away this long, and whose keeper has said nothing, counts as gone."""
_NAMES_SHOWN = 5


class Desks:
    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._desks: dict[str, Desk] = {}
        for folder in setting.staging.folder.glob("*"):
            try:
                self.of(folder.name)
            except (StokerError, OSError) as error:
                log.error("%s", error)

    @property
    def is_empty(self) -> bool:
        return not self._desks

    def configure(self, config: DatasetConfig) -> None:
        self._setting.write_back = config.write_back and self._setting.staging.is_durable
        self._setting.staging.quota = config.cache.quota

    def of(self, mount: str) -> Desk:
        if mount not in self._desks:
            self._desks[mount] = Desk(self._setting, self._setting.staging.folder / mount)
        return self._desks[mount]

    async def answer(self, mount: str, request: Operation, descriptors: Sequence[Descriptor]) -> Message | None:
        async def find() -> Desk:
            return self.of(mount)

        staging = self._setting.staging
        try:
            desk = self._desks.get(mount) or await staging.outlast(find, staging.folder / mount)
        except OSError as error:
            raise StokerError(f"cannot stage writes in {staging.folder}: {error.strerror}") from None
        return await desk.answer(request, descriptors)

    def tidy(self, connected: Collection[str]) -> None:
        now = time.monotonic()
        for mount, desk in list(self._desks.items()):
            if mount in connected:
                desk.last_seen, desk.ended = now, False
                desk.tidy()
            elif desk.ended or now - desk.last_seen > ABANDONED_SECONDS:
                desk.end()
                if desk.is_idle:
                    self._desks.pop(mount).close(remove=True)

    async def drain(self, mount: str | None, seconds: float, ended: bool) -> str:
        """Waits for one mount's uploads, or for all. Returns what is left, in words."""
        desks = {name: desk for name, desk in self._desks.items() if mount in (None, name)}
        deadline = time.monotonic() + seconds
        while True:
            for desk in desks.values() if ended else ():
                desk.end()
            is_done = all(desk.is_idle if ended else not desk.drafts.pending for desk in desks.values())
            if is_done or time.monotonic() >= deadline:
                break
            await asyncio.sleep(0.02)
        for name, desk in desks.items():
            if ended and desk.is_idle and name in self._desks:
                self._desks.pop(name).close(remove=True)
        left = [node for desk in desks.values() for node in desk.drafts.pending]
        if not left:
            return ""
        shown = "; ".join(f"{node.record.path} is in {node.draft and node.draft.path}" for node in left[:_NAMES_SHOWN])
        return f"the store lacks {len(left):,} closed files ({format_size(sum(node.size for node in left))}): {shown}"

    def report(self, status: DatasetStatus) -> None:
        for desk in self._desks.values():
            if pending := desk.drafts.pending:
                status.pending_files += len(pending)
                status.pending_bytes += sum(node.size for node in pending)
                status.upload_problem = desk.drafts.problem or status.upload_problem

    def close(self) -> None:
        self._setting.keeping.close()
        for desk in self._desks.values():
            desk.close(remove=False)
