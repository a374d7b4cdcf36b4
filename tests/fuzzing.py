"""Values that pass a message's schema and are otherwise as awkward as can be."""

import msgspec
from msgspec import inspect

_NUMBERS = [0, 0, 1, 1, 1, 2, -1, 0o100644, 0o40755, 0o120777, 4095, 2**22, 2**31, 2**32, 2**62, 2**63 - 1, 2**64 - 1]
_TEXTS = ["", "a", "a", "b", "a/b", ".", "..", "/", "\0", "é" * 200, "x" * 4096, "%2F", "live"]
_NAMES = [b"preload.", b"free.", b"diff.", b"order.", b"order-end.", b"order-state.", b"snapshots", b""]


def arbitrary(kind, chance, known):
    """`known` are ids that mean something to the receiver."""
    while True:
        try:
            return msgspec.convert(_value(inspect.type_info(kind), chance, known), kind)
        except msgspec.ValidationError:
            continue


def _value(info, chance, known):
    match info:
        case inspect.UnionType():
            return _value(chance.choice(info.types), chance, known)
        case inspect.StructType():
            fields = {each.encode_name: _value(each.type, chance, known) for each in info.fields}
            return fields | ({info.tag_field: info.tag} if info.tag else {})
        case inspect.ListType():
            return [_value(info.item_type, chance, known) for _ in range(chance.choice([0, 1, 3]))]
        case inspect.TupleType():
            return [_value(each, chance, known) for each in info.item_types]
        case inspect.IntType():
            return chance.choice(chance.choice([_NUMBERS, [1, *(each for each in known if isinstance(each, int))]]))
        case inspect.FloatType():
            return chance.choice([0.0, 0.01, -1.0])
        case inspect.BoolType():
            return chance.random() < 0.5
        case inspect.StrType():
            return chance.choice(_TEXTS)
        case inspect.BytesType():
            attribute = (
                b"user.stoker." + chance.choice(_NAMES) + bytes(chance.choices(b"01a.-\xff", k=chance.randrange(12)))
            )
            return chance.choice(
                [b"", chance.randbytes(16), attribute, *(each for each in known if isinstance(each, bytes))]
            )
    return None
