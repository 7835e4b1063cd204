"""Rewrites a conversation for a template that would refuse or drop a part of it. A content is a list of parts."""

from collections.abc import Callable

from ..text.responses import Json


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _merged(messages: list[Json], belongs_with: Callable[[Json, Json], bool]) -> list[Json]:
    merged: list[Json] = []
    for message in messages:
        if merged and belongs_with(merged[-1], message):
            merged[-1]["content"] += message["content"]
            merged[-1] |= {name: value for name, value in message.items() if name == "tool_calls"}
        else:
            merged.append(message | {"content": list(message["content"])})
    return merged


def with_one_system_message(messages: list[Json], takes_first: bool, takes_later: bool) -> list[Json]:
    """One that the template cannot take in its place becomes the user's."""
    return [
        each | {"role": "user"} if each["role"] == "system" and not (takes_later if number else takes_first) else each
        for number, each in enumerate(_merged(messages, lambda last, new: last["role"] == new["role"] == "system"))
    ]


def with_alternating_roles(messages: list[Json]) -> list[Json]:
    return _merged(messages, lambda last, new: last["role"] == new["role"] != "tool" and "tool_calls" not in last)


def with_calls_in_words(messages: list[Json], write: Callable[[list[Json]], str]) -> list[Json]:
    plain = [dict(message) for message in messages]
    for message in plain:
        if calls := message.pop("tool_calls", None):
            message["content"] = [*message["content"], text_part(write([call["function"] for call in calls]))]
    return plain


def with_results_in_words(messages: list[Json]) -> list[Json]:
    plain = []
    for message in _merged(
        list(map(_tagged_result, messages)), lambda last, new: last["role"] == new["role"] == "tool"
    ):
        plain.append({"role": "user", "content": message["content"]} if message["role"] == "tool" else message)
    return plain


def _tagged_result(message: Json) -> Json:
    parts = [text_part("<tool_response>"), *message["content"], text_part("</tool_response>")]
    return message | {"content": parts} if message["role"] == "tool" else message


def with_one_call_each(messages: list[Json]) -> list[Json]:
    """Each further call of a message becomes a message of its own, after the result of the call before it."""
    spread: list[Json] = []
    later: list[Json] = []
    for message in messages:
        if message["role"] != "tool":
            spread += reversed(later)
            calls = message.get("tool_calls", [])
            later = [{"role": "assistant", "content": [], "tool_calls": [call]} for call in calls[:0:-1]]
            spread.append(message | {"tool_calls": calls[:1]} if calls else message)
        else:
            spread += [message, later.pop()] if later else [message]
    return spread + later[::-1]


def without_reasoning_beside_text_and_calls(messages: list[Json]) -> list[Json]:
    return [
        each | {"reasoning_content": None} if each.get("tool_calls") and each["content"] else each for each in messages
    ]


def with_joined_texts(messages: list[Json], keeps_parts: bool) -> list[Json]:
    """Joins neighbouring texts by line breaks. Side by side, two halves could spell a special token."""
    joined = []
    for message in messages:
        runs: list[Json | list[str]] = []
        for part in message["content"]:
            if part["type"] != "text":
                runs.append(part)
            elif runs and isinstance(runs[-1], list):
                runs[-1].append(part["text"])
            else:
                runs.append([part["text"]])
        parts = [text_part("\n".join(run)) if isinstance(run, list) else run for run in runs or [[""]]]
        joined.append(message | {"content": parts if keeps_parts else parts[0]["text"]})
    return joined
