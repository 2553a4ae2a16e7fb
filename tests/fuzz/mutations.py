"""Seeded damage to a model or an identifier."""

import math

import numpy as np
import onnx
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

_EDGES = [0, 1, -1, 2, -2, 3, 4, 7, 16, 17, 64, 255, 10**4, 2**31 - 1, -(2**31), 2**40, 2**63 - 1]
_EDGES += [-(2**63)]
_FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 1e-30, 1e30, math.inf, -math.inf, math.nan]
_TEXTS = ["", "\x1b[2J\n", "../outside", "/", "é" * 300, "%s{}\"'", "a\0b", "-1", "9" * 30]
_OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas()})


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at, length = rng.randrange(len(data) + 1), rng.randint(1, 8)
        byte = data[at] if at < len(data) else 0
        match rng.randrange(10):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + length]
            case 2:
                data[at:at] = rng.choice([rng.randbytes(length), data[at : at + length]])
            case 3 | 4:
                data[at : at + 1] = [rng.choice([0, 0x7F, 0x80, 0xFF, rng.randrange(256)])]
            case _:
                data[at : at + 1] = [byte ^ 1 << rng.randrange(8)]
    return bytes(data)


def mutate_fields(model, rng):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        if fields := list(_fields(model)):
            words = [v for m, f in fields if isinstance(v := getattr(m, f.name), str)]
            words += [name for node in model.graph.node for name in node.output]
            weights = [_interest(*field) for field in fields]
            _mutate(*rng.choices(fields, weights)[0], [*words, "x"], rng)
    return model.SerializeToString()


def _fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.type == FieldDescriptor.TYPE_MESSAGE:
            for child in [value] if isinstance(value, Message) else value:
                yield from _fields(child)


def _interest(message, field):
    """Most damage to a name is refused at once; damage to a number goes further."""
    numbers = ("i", "ints", "f", "floats", "s", "raw_data", "dims", "version", "op_type")
    return 4 if field.name in numbers else 1


def _mutate(message, field, words, rng):
    value = getattr(message, field.name)
    if isinstance(value, Message) or rng.random() < 0.08:
        message.ClearField(field.name)
    elif field.name == "raw_data" and message.data_type == onnx.TensorProto.INT64 and value[7:]:
        items = np.frombuffer(value[: len(value) // 8 * 8], np.int64).copy()
        at = rng.randrange(len(items))
        items[at] = _integer(int(items[at]), 64, rng)
        message.raw_data = items.tobytes()
    elif isinstance(value, int | float | str | bytes):
        setattr(message, field.name, _scalar(field, value, words, rng))
    else:
        _mutate_list(field, value, words, rng)


def _mutate_list(field, items, words, rng):
    at, choice = rng.randrange(len(items)), rng.randrange(6)
    if choice == 0:
        del items[at]
    elif choice == 1:
        items.reverse()
    elif choice == 2 or field.type == FieldDescriptor.TYPE_MESSAGE:
        items.append(items[at])
        if choice > 3:
            del items[at]
    else:
        items[at] = _scalar(field, items[at], words, rng)


def _scalar(field, value, words, rng):
    if field.enum_type is not None:
        return rng.choice(field.enum_type.values).number
    if isinstance(value, float):
        return rng.choice(_FLOATS)
    if isinstance(value, int):
        if field.name in ("data_type", "elem_type", "version") and rng.random() < 0.8:
            return rng.randrange(30)
        number = _integer(value, 32 if field.type == FieldDescriptor.TYPE_INT32 else 64, rng)
        return number % 2**64 if field.type == FieldDescriptor.TYPE_UINT64 else number
    if field.type == FieldDescriptor.TYPE_BYTES:
        return mutate_bytes(value, rng)
    if field.name == "op_type":
        return rng.choice(_OPERATORS if rng.random() < 0.6 else words)
    return rng.choice(_TEXTS if rng.random() < 0.25 else words)


def _integer(value, bits, rng):
    number = rng.choice([value + 1, value - 1, -value, 2 * value, *rng.sample(_EDGES, 4)])
    return max(-(2 ** (bits - 1)), min(number, 2 ** (bits - 1) - 1))


def mutate_identifier(text, others, rng):
    for _ in range(rng.choice([1, 1, 2, 3])):
        parts = text.split("_")
        at, borrowed = rng.randrange(len(parts)), rng.choice(rng.choice(others).split("_"))
        match rng.randrange(10):
            case 0:
                del parts[at]
            case 1:
                parts.append(borrowed)
            case 2:
                parts[at] = rng.choice([borrowed, *_TEXTS])
            case 3:
                parts[at] = mutate_bytes(parts[at].encode(), rng).decode(errors="replace")
            case _:
                sizes = (str(rng.choice(_EDGES[:8] * 3 + _EDGES)) for _ in parts[-1].split("x"))
                parts[-1] = f"{parts[-1].partition(':')[0]}:{'x'.join(sizes)}"
        text = "_".join(parts)
    return text
