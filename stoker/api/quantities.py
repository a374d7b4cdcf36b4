"""Sizes as people write them."""

import re
from decimal import Decimal

from stoker.api.errors import BadInput

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

# Written so that Python and Kubernetes' RE2 agree on it: the CRDs use it too.
SIZE_PATTERN = r"^\s*([0-9]+(?:\.[0-9]+)?)\s*(?:([kKmMgGtTpP])([iI])?)?([bB])?\s*$"
_PREFIXES = "KMGTP"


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
