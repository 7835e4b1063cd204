"""The fields that chat completions and plain completions share."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from .. import limits
from ..bodies import Body, Fields

_StopString = Annotated[str, Field(min_length=1, max_length=limits.STOP_CHARACTERS)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Bias = Annotated[float, Field(ge=-100, le=100)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]


def _listed(given: Any) -> Any:
    return ([given] if given else []) if isinstance(given, str) else given


def _few_biases(given: Any) -> Any:
    if isinstance(given, dict) and len(given) > limits.LOGIT_BIASES:
        raise ValueError(f"it may have at most {limits.LOGIT_BIASES} entries")
    return given


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: bool = False


class GenerationBody(Body):
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Annotated[list[_StopString], Field(max_length=limits.STOP_STRINGS), BeforeValidator(_listed)] = Field([])
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    frequency_penalty: _Penalty = 0
    presence_penalty: _Penalty = 0
    logit_bias: Annotated[dict[str, _Bias], BeforeValidator(_few_biases)] = Field({})
    # These are not OpenAI's. They have the names that vLLM gives them.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None
    ignore_eos: bool = False
