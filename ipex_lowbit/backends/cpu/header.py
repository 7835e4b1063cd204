"""The structures and constants of csrc/api.h, which says what each field means."""

import ctypes
import itertools
from ctypes import POINTER, c_double, c_int64, c_void_p
from typing import Any

import torch

from ...formats import FORMATS
from ...formats.rotated import RANK
from ...spec.checks import MAX_EXPERTS, MAX_HEAD_DIM, MAX_TAPS
from ...spec.probes import ACTIVATIONS
from ...spec.projections import MAX_ADAPTERS
from ...state.codecs import CODECS
from ...state.outliers import MAX_OUTLIERS
from ...torch_internals import TWISTER_WORDS

VERSION = 8
_STRUCTURES: list[Any] = []
_CONSTANTS = {"kMaxHeadDim": MAX_HEAD_DIM, "kMaxOutliers": MAX_OUTLIERS, "kTwisterWords": TWISTER_WORDS}
_CONSTANTS |= {"kMaxAdapters": MAX_ADAPTERS, "kMaxExperts": MAX_EXPERTS, "kMaxTaps": MAX_TAPS, "kFeedbackRank": RANK}


def _enumerate(keys: Any, names: str, first: int = 0, step: int = 1) -> dict[Any, int]:
    """Numbers `keys` in order, and notes the header's name for each number."""
    numbers = {key: first + step * place for place, key in enumerate(keys)}
    _CONSTANTS.update(zip(names.split(), numbers.values(), strict=True))
    return numbers


LEVELS = tuple(
    _enumerate(("portable", "avx2", "avx-vnni", "avx512-vnni", "amx"), "kPortable kAvx2 kAvxVnni kAvx512Vnni kAmx")
)
DTYPES = _enumerate((torch.float32, torch.float16, torch.bfloat16), "kF32 kF16 kBF16")
MASK_DTYPES = DTYPES | _enumerate((torch.bool,), "kBool", first=3)
DENSE = _enumerate((None,), "kDense")[None]
FORMAT_NUMBERS = _enumerate(
    FORMATS,
    "kSymInt4 kAsymInt4 kSymInt5 kAsymInt5 kSymInt8 kNf4 kFp4 kFp6 kFp8E4M3 kFp8E5M2 kFp16 kBf16 kW8A8 "
    "kRot4 kRot3 kIq4Nl kMxfp4 kQ6K kQ3K kQ2K",
    first=1,
)
CACHE_NUMBERS = _enumerate(CODECS, "kCacheF32 kCacheF16 kCacheBF16 kCacheInt8 kCacheFp8 kCacheInt4")
NORM_NUMBERS = _enumerate((None, "rms", "layer"), "kNoNorm kRmsNorm kLayerNorm")
ACTIVATION_NUMBERS = _enumerate(ACTIVATIONS, "kSilu kGelu kGeluTanh kQuickGelu kRelu kReluSquared")
GATE_NUMBERS = _enumerate((None, "own", "packed", "interleaved"), "kNoGate kOwnGate kPackedGate kInterleavedGate")
OP_NUMBERS = _enumerate(
    ("attention", "mlp", "experts", "delta_net", "short_conv"), "kAttention kMlp kExperts kDeltaNet kShortConv"
)
ROPE_NUMBERS = _enumerate((None, "halves", "neighbours"), "kNoRope kRopeHalves kRopeNeighbours")
ANGLES_NUMBERS = _enumerate(("channel", "pair", "pair twice"), "kPerChannel kPerPair kPerPairTwice")
SCORING_NUMBERS = _enumerate(("softmax", "sigmoid"), "kSoftmax kSigmoid")
OUT_OF_MEMORY, NOT_FINITE, TOO_LARGE = _enumerate(range(3), "kOutOfMemory kNotFinite kTooLarge", -1, -1).values()
_REASONS = {
    "kBadLevel": "the instruction set is unknown, or this build or CPU lacks it",
    "kBadThreads": "the thread count is not between 1 and 4096",
    "kBadFormat": "a weight format is unknown, or has no such kernel",
    "kBadDType": "a dtype is unknown",
    "kBadCacheFormat": "the cache format is unknown",
    "kBadNorm": "a norm is of an unknown kind",
    "kBadActivation": "the activation is unknown",
    "kBadGate": "the gate is of an unknown kind",
    "kBadFlag": "a flag is neither 0 nor 1, or contradicts another, as when cross attention is causal",
    "kBadSize": "a size is out of range, or does not fit the other sizes",
    "kBadResume": "this thread did not pause there, or another call, such as a signal handler's, came in between",
    "kBadIndex": "a token id or a channel number is out of range",
    "kNullPointer": "a required pointer is null",
    "kBadOp": "a sublayer's op is unknown",
}
REFUSALS = {number: reason for reason, number in _enumerate(_REASONS.values(), " ".join(_REASONS), -4, -1).items()}
BAD_INDEX = _CONSTANTS["kBadIndex"]


def _structure(name: str, **fields: Any) -> Any:
    """Keyword arguments construct it. Its `owners` attribute keeps alive whatever its addresses point into."""
    made = type(name, (ctypes.Structure,), {"_fields_": list(fields.items()), "owners": None})
    _STRUCTURES.append(made)
    return made


_INT, _POINTER = c_int64, c_void_p
# fmt: off
Array = _structure("Array", data=_POINTER, dtype=_INT)
Linear = _structure(
    "Linear", format=_INT, rows=_INT, cols=_INT, weight=Array, transposed=_INT, bias=Array, input_scale=_POINTER,
    static_scale=_POINTER, input_order=_POINTER, adapters=_POINTER, adapter_count=_INT,
)
Adapter = _structure("Adapter", a=Linear, b=Linear, scale=c_double)
Norm = _structure("Norm", kind=_INT, weight=Array, bias=Array, eps=c_double, offset=c_double)
Attention = _structure(
    "Attention", heads=_INT, kv_heads=_INT, head_dim=_INT, causal=_INT, cross=_INT, state=_INT, borrows=_INT,
    window=_INT, rotary=_INT, rope=_INT, angles=_INT, scale=c_double, softcap=c_double, qkv_count=_INT, qkv=Linear * 3,
    out=Linear, q_norm=Norm, k_norm=Norm, v_norm=Norm, qk_norm_spans_heads=_INT, q_norm_width=_INT,
    k_norm_width=_INT, gated=_INT, sinks=Array,
)
Mlp = _structure(
    "Mlp", gate_kind=_INT, activation=_INT, gate=Linear, up=Linear, down=Linear, limit=c_double, sharpness=c_double,
    output_gate=POINTER(Linear), takes_layer_input=_INT, layer_input_column=_INT,
)
Experts = _structure(
    "Experts", count=_INT, top_k=_INT, first=Mlp, router=Linear, router_norm=Norm, logit_scale=c_double, scoring=_INT,
    choice_bias=Array, renormalizes=_INT, weight_scale=c_double, expert_scales=Array,
)
Convolution = _structure("Convolution", taps=_INT, weight=Array, bias=Array)
DeltaNet = _structure(
    "DeltaNet", key_heads=_INT, value_heads=_INT, key_dim=_INT, value_dim=_INT, grouped=_INT, state=_INT,
    input_count=_INT, inputs=Linear * 4, out=Linear, conv=Convolution, a_log=Array, dt_bias=Array, norm=Norm,
)
ShortConv = _structure("ShortConv", state=_INT, input=Linear, out=Linear, conv=Convolution)
Sublayer = _structure(
    "Sublayer", op=_INT, attention=POINTER(Attention), mlp=POINTER(Mlp), experts=POINTER(Experts),
    delta_net=POINTER(DeltaNet), short_conv=POINTER(ShortConv), pre_norm=Norm, post_norm=Norm, sum_norm=Norm,
    scale=Array, sum_scale=Array, multiplier=c_double, scale_is_gate=_INT, shares_input=_INT, joins_next=_INT,
    joint_norm=Norm, ends_layer=_INT, is_shard=_INT,
)
Stack = _structure(
    "Stack", width=_INT, sublayer_count=_INT, sublayers=POINTER(Sublayer), embedding=POINTER(Linear),
    codebook=_POINTER, embedding_scale=c_double, adds_positions=_INT, final_norm=Norm, head=POINTER(Linear),
    logit_divisor=c_double, logit_softcap=c_double,
)
KVState = _structure(
    "KVState", keys=_POINTER, values=_POINTER, format=_INT, heads=_INT, head_dim=_INT, capacity=_INT, head_rows=_INT,
    origin=_INT, window=_INT, outliers=_POINTER, outlier_count=_INT,
)
RecurrentState = _structure("RecurrentState", snapshots=_POINTER, floats=_INT, slots=_INT, origin=_INT, keep=_INT)
Rotary = _structure("Rotary", cos=Array, sin=Array, rows=_INT, dim=_INT)
Mask = _structure("Mask", entries=Array, head_stride=_INT, token_stride=_INT)
Sequence = _structure(
    "Sequence", tokens=_INT, past=_INT, source_tokens=_INT, source_past=_INT, states=_POINTER, state_count=_INT,
    recurrent_states=_POINTER, recurrent_state_count=_INT, rotaries=_POINTER, rotary_count=_INT, rotary_row=_INT,
    mask=Mask, cross_mask=Mask, visible=_POINTER, visible_count=_INT,
)
Stage = _structure("Stage", tasks=_INT, seconds=c_double, serial_seconds=c_double)
StageProfile = _structure("StageProfile", stages=POINTER(Stage), room=_INT, count=_INT)
Step = _structure(
    "Step", sequences=POINTER(Sequence), sequence_count=_INT, ids=_POINTER, input=Array, output=Array, source=Array,
    mlp_row_scale=Array, layer_inputs=Array, layer_input_width=_INT, logit_tokens=_POINTER, logit_count=_INT,
    logits=_POINTER, best=_POINTER, partials=_POINTER, partial_count=_POINTER, profile=POINTER(StageProfile),
)
Draw = _structure(
    "Draw", scores=_POINTER, rows=_INT, vocabulary=_INT, temperature=c_double, top_k=_INT, top_p=c_double,
    words=_POINTER, words_used=_INT, tokens=_POINTER,
)
# fmt: on


class _LayoutEntry(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("value", c_int64), ("is_double", c_int64))


def declared_layout() -> dict[str, tuple[int, bool]]:
    """Each structure's size, field's offset and constant's value above, with whether it is a double."""
    layout = {name: (value, False) for name, value in _CONSTANTS.items()} | {"kLevelCount": (len(LEVELS), False)}
    for each in _STRUCTURES:
        layout[each.__name__] = ctypes.sizeof(each), False
        layout |= {
            f"{each.__name__}.{name}": (getattr(each, name).offset, kind is c_double) for name, kind in each._fields_
        }
    return layout | {"kDone": (0, False)}


def built_layout(library: ctypes.CDLL) -> dict[str, tuple[int, bool]]:
    """The same as the library's compiler saw it."""
    library.lb_layout.restype = POINTER(_LayoutEntry)
    entries = itertools.takewhile(lambda entry: entry.name, library.lb_layout())
    return {entry.name.decode(): (entry.value, bool(entry.is_double)) for entry in entries}
