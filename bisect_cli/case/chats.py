"""Turns the messages and tools of any API or data set into the form that chat templates expect."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from bisect_cli.case.documents import parse_json
from bisect_cli.case.media import SOURCE, take_fields
from bisect_cli.case.values import as_bool, as_it_looks, as_text, plain_key, shown
from bisect_cli.errors import CaseError

Message = dict[str, Any]

# The fields of a request that go to the template under their own names.
TEMPLATE_FIELDS = (
    "tools",
    "documents",
    "add_generation_prompt",
    "continue_final_message",
    "reasoning_effort",
)
_UNREAD_FIELDS = ("video", "videos", "video_data", "multi_modal_data", "multimodal_data", "pixel_values")
_FILE_PARTS = {
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
}
_SPELLINGS = {"from": "role", "value": "content", "parts": "content"}
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_CALLS = ("tool_use", "function_call")
_RESULTS = ("tool_result", "function_call_output")
# Arguments of transformers' `apply_chat_template` that are not the template's variables.
_RESERVED = re.compile(
    r"self|messages|conversation|chat_template|tokenize|tokenizer_kwargs|padding|truncation|max_length"
    r"|return_(tensors|dict|assistant_tokens_mask)"
)
_EXAMPLE = '{"role": "user", "content": "Hello"}'


@dataclass(frozen=True)
class _File:
    kind: str
    source: Any


def is_message(item: Any) -> bool:
    if not isinstance(item, Mapping):
        return False
    keys = {_SPELLINGS.get(key, key) for key in map(plain_key, item)}
    return "role" in keys and bool(keys & {"content", "tool_calls"})


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and is_message(value[0])


def messages_from(value: Any) -> tuple[Message, ...]:
    """Their files are left for `attachments.with_own_media`."""
    if not isinstance(value, list | tuple) or not value or not all(isinstance(m, Mapping) for m in value):
        raise CaseError(f"messages must be a list such as [{_EXAMPLE}].")
    return tuple(_plain([message for item in value for message in _messages(item)]))


def system_message(system: Any) -> Message:
    """Of a system prompt that stood beside the messages."""
    return _plain({"role": "system", "content": _text_of(system)})


def template_args(fields: Mapping[str, Any]) -> dict[str, Any] | None:
    """What a request hands to the chat template beside its messages. None if that is nothing unusual."""
    own = _parsed(fields.get("chat_template_kwargs", {}))
    if not isinstance(own, Mapping):
        raise CaseError('chat_template_kwargs must be a table such as {"enable_thinking": false}.')
    for key in own:
        if _RESERVED.fullmatch(str(key)):
            raise CaseError(f"chat_template_kwargs cannot set {key}, which is no variable of a template.")
    given = {key: fields[key] for key in TEMPLATE_FIELDS if key in fields} | dict(own)
    args = as_it_looks("chat_template_kwargs", given)
    if tools := _parsed(args.pop("tools", None)):
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise CaseError('tools must be a list such as [{"type": "function", "function": {...}}].')
        args["tools"] = [_tool(tool) for tool in tools]
    continues = as_bool("continue_final_message", args.pop("continue_final_message", False))
    prompts = as_bool("add_generation_prompt", args.pop("add_generation_prompt", not continues))
    if continues and prompts:
        raise CaseError("continue_final_message and add_generation_prompt are both true. Keep one.")
    if not prompts:
        args["add_generation_prompt"] = False
    if continues:
        args["continue_final_message"] = True
    return _plain(args) or None


def refuse_unread(fields: Mapping[str, Any]) -> None:
    for key in _UNREAD_FIELDS:
        value = fields.get(key)
        is_empty = value is None or (isinstance(value, str | list | dict) and not value)
        if not is_empty:
            raise _only_text(f"This request has {key}")


def require_unicode(text: str) -> str:
    if re.search("[\ud800-\udfff]", text):
        raise CaseError("A prompt is not valid Unicode. Save it in a file as UTF-8, and use --prompt-file.")
    return text


def _messages(item: Mapping[str, Any]) -> Iterator[Message]:
    """Anthropic keeps tool calls and their results among a message's parts, so one may become several."""
    message = {_SPELLINGS.get(plain_key(key), plain_key(key)): value for key, value in item.items()}
    if message.get("type") in (*_CALLS, *_RESULTS):  # OpenAI's Responses API has them between the messages
        message = {"role": "assistant", "content": [message]}
    if not isinstance(message.get("role"), str) or not {"content", "tool_calls"} & set(message):
        raise CaseError(f"Each message needs a role and content, as in {_EXAMPLE}.")
    refuse_unread(message)
    role = message["role"].strip().lower()
    message["role"] = _ROLES.get(role, role)
    calls = message.pop("tool_calls", None) or []
    if not isinstance(calls, list):
        raise CaseError("tool_calls must be a list.")
    calls, results = list(calls), []
    texts: list[Any] = [_File(kind, given) for kind, given in take_fields(message)]
    content: Any = message.get("content")
    for part in content if isinstance(content, list | tuple) else [content]:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind in _CALLS:
            function = {"name": part.get("name"), "arguments": part.get("input", part.get("arguments"))}
            calls.append(
                {"id": part.get("call_id", part.get("id")), "type": "function", "function": function}
            )
        elif kind in _RESULTS:
            id, result = part.get("tool_use_id", part.get("call_id")), part.get("content", part.get("output"))
            results.append({"role": "tool", "tool_call_id": id, "content": _text_of(result)})
        elif kind == "thinking":
            message["reasoning_content"] = _text_of(part.get("thinking"))
        else:
            texts.append(_file_in(part) or part)
    yield from results
    if calls:
        message["tool_calls"] = [_call(call) for call in calls]
    if texts or calls or not results:
        yield message | {"content": _content(texts)}


def _file_in(part: Any) -> _File | None:
    if not isinstance(part, Mapping):
        return None
    fields = {plain_key(key): value for key, value in part.items()}
    kind = _FILE_PARTS.get(str(fields.get("type", next(iter(fields), ""))))
    for key in ("inline_data", "file_data"):  # Gemini's, which go by their media type
        if isinstance(inner := fields.get(key), Mapping):
            named = {plain_key(name): value for name, value in inner.items()}
            kind = _FILE_PARTS.get(str(named.get("mime_type")).partition("/")[0])
    if kind is None:
        return None
    names_its_file = any(value for key, value in fields.items() if key != "type")
    return _File(kind, part if names_its_file else None)


def _content(parts: list[Any]) -> str | list[dict[str, Any]]:
    if not any(isinstance(part, _File) for part in parts):
        return _text_of(parts)
    return [
        {"type": part.kind, SOURCE: part.source}
        if isinstance(part, _File)
        else {"type": "text", "text": _text_of(part)}
        for part in parts
        if part
    ]


def _text_of(content: Any) -> str:
    """Most templates take only text, so parts are joined with line breaks, as vLLM and llama.cpp join them."""
    if content is None:
        return ""
    if isinstance(content, list | tuple):
        return "\n".join(map(_text_of, content))
    if not isinstance(content, Mapping):
        return content if isinstance(content, str) else as_text("A message's content", content)
    if "parts" in content:
        return _text_of(content["parts"])
    if content.get("type", "text") in _TEXT_PARTS and "text" in content:
        return _text_of(content["text"])
    raise _only_text(
        f"A message has a part of the kind {shown(content.get('type') or next(iter(content), ''))}"
    )


def _only_text(what: str) -> CaseError:
    return CaseError(
        f"{what}, and only text, images and sound can be compared, as parts of a message. Take it out."
    )


def _call(call: Any) -> Any:
    """OpenAI sends a call's arguments as JSON text, and templates expect a table."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "arguments" not in function:
        return call
    return {**call, "function": {**function, "arguments": _parsed(function["arguments"])}}


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Anthropic, OpenAI's Responses API and many data sets have a function's fields at the top."""
    has_schema = bool(tool.keys() & {"input_schema", "parameters"})
    if "function" in tool or not (has_schema or tool.get("type") == "function"):
        return tool
    function = {
        "parameters" if key == "input_schema" else key: value
        for key, value in tool.items()
        if key not in ("type", "cache_control")
    }
    return {"type": "function", "function": function}


def _parsed(value: Any) -> Any:
    """Data sets often keep a list or a table as JSON text."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return parse_json(value)
    except ValueError:
        return value


def _plain(data: Any) -> Any:
    return json.loads(require_unicode(json.dumps(data, default=str, ensure_ascii=False)))
