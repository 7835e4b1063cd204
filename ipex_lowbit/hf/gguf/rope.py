"""A GGUF file's RoPE settings, as transformers' `rope_parameters`."""

from ...errors import CheckpointError
from ..limits import MAX_POSITIONS
from .keys import Keys, Settings
from .tensors import decode

DIVISORS = "rope_freqs.weight"


def original_context(keys: Keys) -> int:
    return keys.integer("rope.scaling.original_context_length", 0, least=0, most=MAX_POSITIONS) or keys.context


def _yarn(keys: Keys) -> Settings:
    parameters: Settings = {"original_max_position_embeddings": original_context(keys)}
    for name, key in (("attention_factor", "attn_factor"), ("beta_fast", "beta_fast"), ("beta_slow", "beta_slow")):
        if (value := keys.number(f"rope.scaling.yarn_{key}", None, least=1e-3, most=1e3)) is not None:
            parameters[name] = value
    return parameters | ({} if keys.flag("rope.scaling.yarn_truncate", True) else {"truncate": False})


def base(keys: Keys, suffix: str = "", default: float = 1e4) -> Settings:
    """Returns RoPE without scaling. The key for layers with a sliding window has a `suffix`."""
    return {"rope_type": "default", "rope_theta": keys.number(f"rope.freq_base{suffix}", default, least=2, most=1e30)}


def scaled(keys: Keys) -> Settings:
    """Returns RoPE as the keys scale it. As in llama.cpp, a factor without a type is linear, and 0 means no scaling."""
    parameters, kind = base(keys), keys.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise keys.refusal("rope.scaling.type", "is a RoPE scaling that ipex-lowbit does not apply")
    factor = 0.0
    for name in ("rope.scale_linear", "rope.scaling.factor"):  # The newer key wins.
        if 0 < (factor := keys.number(name, factor)) < 1e-3:
            raise keys.refusal(name, "is too small for a RoPE scaling factor")
    if kind == "yarn":
        return parameters | {"rope_type": "yarn", "factor": factor or 1.0, **_yarn(keys)}
    if kind == "linear" and factor not in (0, 1):
        return parameters | {"rope_type": "linear", "factor": factor}
    return parameters


def divisors(keys: Keys, name: str, rotated: int, most: float = 1e9) -> list[float]:
    """Reads a tensor that has a divisor for each frequency of `rotated` channels. No key may scale RoPE as well."""
    if (kind := scaled(keys)["rope_type"]) != "default":
        raise CheckpointError(f"{keys.file.path} asks for {kind} RoPE scaling on top of {name}, which is not applied.")
    tensor = keys.file.take(name)
    values = decode(tensor).tolist() if tensor.shape == (rotated // 2,) else []
    if not values or not all(1e-3 <= each <= most for each in values):
        raise CheckpointError(f"{keys.file.path}: {name} is not {rotated // 2} positive divisors for RoPE.")
    return values


def rope_parameters(keys: Keys, rotated: int) -> Settings:
    """Returns the RoPE settings. Llama 3's scaling is stored as a divisor per frequency, as longrope takes it."""
    if DIVISORS not in keys.file.tensors:
        return scaled(keys)
    factors = divisors(keys, DIVISORS, rotated)
    return base(keys) | {
        "rope_type": "longrope",
        "short_factor": factors,
        "long_factor": factors,
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": keys.context,
    }


def rotated_share(keys: Keys, head_size: int) -> tuple[int, float]:
    """Returns how many channels of a head RoPE turns, and the share from which transformers gets that number."""
    rotated = keys.integer("rope.dimension_count", head_size, most=head_size)
    if rotated % 2:
        raise keys.refusal("rope.dimension_count", "is odd")
    share = rotated / head_size
    return rotated, share if int(head_size * share) == rotated else (rotated + 0.5) / head_size


def check_sections(keys: Keys) -> None:
    """Checks how RoPE is shared among time, height and width. Text has one position on all three, as plain RoPE has."""
    name = "rope.dimension_sections"
    if name in keys and keys.integers(name, 4)[3]:
        raise keys.refusal(name, "gives RoPE a fourth axis")
