"""The fields of a chat request."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from .. import limits
from ..bodies import Fields, only
from ..text.fields import Count, GenerationBody, TopLogprobs

_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
_Function = Annotated[str, only("function")]


class _Echoed(Fields):
    """Clients send messages back with fields of their own, which ask for nothing."""

    model_config = ConfigDict(extra="ignore")


class ImageUrl(Fields):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class Part(_Echoed):
    type: Annotated[str, only("text", "image_url", "refusal")]
    text: str | None = None
    refusal: str | None = None
    image_url: (
        Annotated[ImageUrl, BeforeValidator(lambda url: {"url": url} if isinstance(url, str) else url)] | None
    ) = None


class CalledFunction(_Echoed):
    name: str
    arguments: str = ""


class ToolCall(_Echoed):
    id: str = ""
    type: _Function = "function"
    function: CalledFunction


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(_Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Part], Field(fail_fast=True), BeforeValidator(_as_parts)] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = Field([])
    tool_call_id: str = ""
    function_call: Annotated[Any, only(None)] = None
    audio: Annotated[Any, only(None)] = None


class Function(Fields):
    name: _Name
    description: str = ""
    parameters: dict[str, Any] = Field({"type": "object", "properties": {}})
    strict: bool = False


class Tool(_Echoed):
    type: _Function = "function"
    function: Function


class ChosenFunction(Fields):
    name: str


class ToolChoice(Fields):
    type: Annotated[str, only("none", "auto", "required", "function")]
    function: ChosenFunction | None = None


class JsonSchema(Fields):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = False


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class TemplateArguments(Fields):
    enable_thinking: bool | None = None


def _as_choice(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else choice


class ChatBody(GenerationBody):
    messages: Annotated[list[Message], Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: Annotated[list[Tool], Field(max_length=limits.TOOLS, fail_fast=True)] = Field([])
    tool_choice: Annotated[ToolChoice, BeforeValidator(_as_choice)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high"] | None = None
    chat_template_kwargs: TemplateArguments = TemplateArguments()
    # These are for OpenAI's bookkeeping, and change no answer.
    metadata: dict[str, Any] | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    store: Annotated[bool, only(False)] = False
    service_tier: Annotated[str, only("auto", "default")] = "auto"
    modalities: Annotated[Any, only(["text"])] = None
