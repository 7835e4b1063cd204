"""Names for the fields of the structs in csrc/api.h, to read and to edit their bytes by."""

import struct


def names(prefix, fields):
    return [f"{prefix}.{field}" if prefix else field for field in fields.split()]


def linear_fields(prefix=""):
    return names(prefix, "format rows cols weight weight.dtype bias bias.dtype input_scale static_scale")


def norm_fields(prefix):
    return names(prefix, "kind weight weight.dtype bias bias.dtype eps offset")


def branch_fields(prefix):
    return [*norm_fields(f"{prefix}.pre"), *norm_fields(f"{prefix}.post"), *names(prefix, "scale scale.dtype is_gate")]


BLOCK = [
    *names("", "width heads kv_heads head_dim window cross parallel scale softcap"),
    *branch_fields("attention"),
    *branch_fields("mlp"),
    "qkv_count",
    *(field for name in ("q", "k", "v", "out") for field in linear_fields(name)),
    *norm_fields("q_norm"),
    *norm_fields("k_norm"),
    *names("", "spans_heads gate_kind activation"),
    *(field for name in ("gate", "up", "down") for field in linear_fields(name)),
]
CALL = [
    *names("", "input input.dtype output output.dtype batch tokens causal cos cos.dtype sin sin.dtype rotary_dim"),
    *names("", "rotary_stride mask mask.dtype mask.batch_stride mask.head_stride mask.token_stride source"),
    *names("", "source.dtype source_tokens row_scale row_scale.dtype"),
    *names("cache", "keys values format capacity past wide wide_count"),
]


def read(data, fields):
    return dict(zip(fields, struct.unpack(f"{len(fields)}q", data), strict=True))


def edited(data, fields, changes):
    """None stands for a null pointer."""
    return struct.pack(
        f"{len(fields)}q", *(changes.get(name, value) or 0 for name, value in read(data, fields).items())
    )
