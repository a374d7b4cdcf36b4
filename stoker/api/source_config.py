"""How a worker reaches one source."""

from msgspec import Struct


class SourceConfig(Struct, frozen=True, kw_only=True, rename="camel", forbid_unknown_fields=True):
    uri: str
    endpoint: str | None = None
    credentials: dict[str, str] = {}  # msgspec copies an empty default
    """Values under their usual names, such as AWS_ACCESS_KEY_ID."""
    trusted: bool = False
    """Whether its author may use what the worker's process can: its environment, identity and local files."""

    def __repr__(self) -> str:
        return "SourceConfig(...)"  # a URI can carry credentials too
