"""Reads and edits the structures of csrc/api.h by dotted names, such as "attention.out.rows"."""

import contextlib
import ctypes

from ipex_lowbit.backends.cpu import header


def _places(value, prefix=""):
    for name, _ in value._fields_:
        field = getattr(value, name)
        if isinstance(field, ctypes.Structure):
            yield from _places(field, f"{prefix}{name}.")
        elif isinstance(field, ctypes.Array):
            for letter, each in zip("qkv" if name == "qkv" else "abcd", field, strict=True):
                yield from _places(each, f"{prefix}{letter}.")
        else:
            yield prefix + name, (value, name)


def places(*structs):
    """Behind a stack lie its first sublayers and an op of each kind, and behind a step its first sequence's parts."""
    found = {}
    for each in structs:
        parts = {"": each}
        if hasattr(each, "sublayers"):
            sublayers = each.sublayers[: each.sublayer_count]
            parts |= dict(zip(("first.", "second.", "third.", "fourth."), sublayers, strict=False))
            parts |= {
                f"{op}.": getattr(one, op)[0] for one in sublayers for op in header.OP_NUMBERS if getattr(one, op)
            }
            if "mlp." in parts and (adapters := parts["mlp."].down.adapters):
                parts["adapter."] = header.Adapter.from_address(adapters)
            parts |= {f"{name}.": getattr(each, name)[0] for name in ("embedding", "head") if getattr(each, name)}
        if hasattr(each, "sequences"):
            parts["sequence."] = sequence = each.sequences[0]
            parts |= {"state.": header.KVState.from_address(sequence.states)} if sequence.states else {}
            parts |= {"rotary.": header.Rotary.from_address(sequence.rotaries)} if sequence.rotaries else {}
            if sequence.recurrent_states:
                parts["memory."] = header.RecurrentState.from_address(sequence.recurrent_states)
        for prefix, part in parts.items():
            found.update(_places(part, prefix))
    return found


class Values(dict):
    def __missing__(self, name):
        assert name.partition(".")[0] in ("state", "rotary", "adapter", *header.OP_NUMBERS), name
        return None


def read(*structs):
    return Values({name: getattr(*place) for name, place in places(*structs).items()})


@contextlib.contextmanager
def editing(changes, *structs):
    """None stands for a null pointer. Names that the structures lack are ignored."""
    words = [(owner, field, changes[name]) for name, (owner, field) in places(*structs).items() if name in changes]
    saved = [(owner, bytes(owner)) for owner, _, _ in words]
    for owner, field, value in words:
        kind = ctypes.c_double if isinstance(getattr(owner, field), float) else ctypes.c_int64
        kind.from_address(ctypes.addressof(owner) + getattr(type(owner), field).offset).value = value or 0
    try:
        yield
    finally:
        for owner, data in saved:
            ctypes.memmove(ctypes.addressof(owner), data, len(data))
