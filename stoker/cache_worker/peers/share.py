"""Which of one dataset's blocks are this worker's to keep, and whom to ask for the others."""

from stoker.api.objects import File
from stoker.cache_worker.peers.roster import Roster
from stoker.catalog.globs import Selection
from stoker.protocol.cache_files import BLOCK_SIZE
from stoker.protocol.config import DatasetConfig, Member

_FORMER_OWNERS = 3


class Share:
    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self._replicas = 1
        self._everywhere: list[Selection] = []
        self._births: dict[str, float] = {}

    def configure(self, config: DatasetConfig) -> None:
        self._replicas = config.cache.replicas
        placed = (job for job in config.jobs if job.placement == "EveryNode" and not job.metadata_only)
        self._everywhere = [Selection(job.include, job.exclude) for job in placed]

    @property
    def copies(self) -> int:
        return max(min(self._replicas, len(self.roster.placement.owners)), 1)

    @property
    def fraction(self) -> float:
        """Of the first copies."""
        return self.roster.me.weight and self.roster.me.weight / self.roster.placement.weight

    def owners(self, file: File, block: int) -> list[Member]:
        return self.roster.placement.ranked(file.id, block)[: self._replicas]

    def owns(self, file: File, block: int) -> bool:
        return self._has_all(file) or self.roster.me in self.owners(file, block)

    def owns_whole(self, file: File) -> bool:
        return self.owns(file, 0) if file.stored.size <= BLOCK_SIZE else self._has_all(file)

    def route(self, file: File, block: int) -> list[Member]:
        """Whom to ask before this worker acts as the owner. All go the same way, so a stand-in too fetches once."""
        if not self.roster.others:
            return []
        return list(filter(self.roster.answers, self.roster.before_me(file.id, block)))[: self._replicas + 1]

    def former_owners(self, file: File, block: int) -> list[Member]:
        """Who may have the block from before: its other owners, and whoever was first in rank at some earlier time."""
        roster = self.roster
        if not roster.others:
            return []
        ranked = roster.placement.ranked(file.id, block)
        found, oldest = [], float("inf")
        for rank, member in enumerate(ranked):
            if member != roster.me and roster.answers(member):
                born = self._births.get(member.name)
                if rank < self._replicas or born is None or born < oldest:
                    found.append(member)
                    oldest = oldest if born is None else min(oldest, born)
                    if len(found) == self._replicas - 1 + _FORMER_OWNERS:
                        break
        return found

    def note_birth(self, member: Member, born: float) -> None:
        self._births[member.name] = born

    def _has_all(self, file: File) -> bool:
        if not self.roster.me.weight:
            return False
        everywhere = any(file.stored.key in selection for selection in self._everywhere)
        return everywhere or len(self.roster.placement.owners) <= self._replicas
