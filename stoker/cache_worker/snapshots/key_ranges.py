"""Dividing an ordered listing among several cursors, with no knowledge of the keys beforehand."""

import os
from dataclasses import dataclass

_LAST = "~"
"""Split points stay in printable ASCII, which every store accepts as a place to start."""


@dataclass(eq=False)
class KeyRange:
    """The keys above `after`, up to and including `through`; None is the end of the listing."""

    after: str = ""
    through: str | None = None

    def __contains__(self, key: str) -> bool:
        return self.after < key and (self.through is None or key <= self.through)

    def touches(self, start: str) -> bool:
        """Whether a key that begins with `start` could be in the range."""
        return self.after[: len(start)] <= start and (self.through is None or start <= self.through)

    def split(self, first_seen: str) -> "KeyRange | None":
        """Give away the far end, judging by the keys from `first_seen` to `after` that were just listed.

        What those keys have in common marks a family, such as one folder or one leading digit. This range keeps the
        rest of the family, which is probably a few times what was seen. If the family reaches past the range's end,
        the range is halved at the first character where that is possible.
        """
        shared = len(os.path.commonprefix([first_seen, self.after]))  # noqa: RUF071 - keys are not paths
        for position in range(max(shared - 1, 0), len(self.after)):
            stem, low = self.after[:position], ord(self.after[position])
            high = low + 1
            if position >= shared and self.through and self.through.startswith(stem):
                high = max(high, (low + ord(self.through[position : position + 1] or " ")) // 2)
            point = stem + chr(min(max(high, ord("!")), ord(_LAST)))
            if point in self and point != self.through:
                far, self.through = KeyRange(point, self.through), point
                return far
        return None
