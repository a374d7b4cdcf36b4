"""Sizes and durations as people write them."""

import re
from decimal import Decimal

from stoker.api.errors import BadInput

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

# Written so that Python and Kubernetes' RE2 agree on it: the CRDs use it too.
SIZE_PATTERN = r"^\s*([0-9]+(?:\.[0-9]+)?)\s*(?:([kKmMgGtTpP])([iI])?)?([bB])?\s*$"
DURATION_PATTERN = r"^\s*(?:[0-9]+(?:\.[0-9]+)?\s*(?:ms|s|m|h|d|w)\s*)+$"
_PREFIXES = "KMGTP"
_SECONDS = {"w": 7 * 86400, "d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}


def parse_size(text: str | int) -> int:
    """Bytes in `10Gi`, `10GiB` (powers of 1024), `10G`, `10GB` (powers of 1000) or a plain number."""
    match = re.fullmatch(SIZE_PATTERN, str(text))
    if not match:
        raise BadInput(f"{text!r} is not a size: write it like 10Gi, 500MB or 1.5Ti")
    number, prefix, binary, byte = match.groups()
    if prefix == "m" and not (binary or byte):
        raise BadInput(f"{text!r} is ambiguous, as Kubernetes reads 'm' as a thousandth: write {number}Mi or {number}M")
    power = _PREFIXES.index(prefix.upper()) + 1 if prefix else 0
    unit: int = (1024 if binary else 1000) ** power
    return int(Decimal(number) * unit)


def format_size(size: float) -> str:
    """A short form such as `1.5Gi`, which `parse_size` reads back."""
    unit = "B"
    for prefix in _PREFIXES:
        if size < 1024:
            break
        size, unit = size / 1024, f"{prefix}i"
    return f"{size:.1f}".removesuffix(".0") + unit


def parse_duration(text: str) -> float:
    """Seconds in `10s`, `1.5h` or `1h30m`."""
    if not re.fullmatch(DURATION_PATTERN, text):
        raise BadInput(f"{text!r} is not a duration: write it with a unit, like 10s, 5m, 1h30m or 7d")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(r"([0-9.]+)\s*([a-z]+)", text))


def format_duration(seconds: float) -> str:
    """The two largest units, such as `1h30m`."""
    left, parts = round(seconds), list[str]()
    for unit in "dhms":
        count, left = divmod(left, int(_SECONDS[unit]))
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"
