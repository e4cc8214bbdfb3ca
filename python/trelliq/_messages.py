"""OpenAI-style messages, checked and put in the form that every chat template takes."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from trelliq import _checks
from trelliq._errors import ArgumentError

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Tools: TypeAlias = Sequence[Mapping[str, Any]]


def plain_messages(messages: object) -> list[dict[str, Any]]:
    """A copy in which each content is a string and no field is None."""
    if not _checks.is_list(messages) or not messages:
        raise _checks.invalid("messages", 'a non-empty list such as [{"role": "user", "content": "Hello"}]', messages)
    return [_plain_message(f"messages[{index}]", message) for index, message in enumerate(messages)]


def plain_tools(tools: object) -> list[dict[str, Any]] | None:
    if tools is None:
        return None
    if not _checks.is_list(tools) or not all(isinstance(tool, Mapping) for tool in tools):
        raise _checks.invalid("tools", "a list of dicts, each the JSON schema of a function", tools)
    return list(_checks.json_data("tools", tools))


def _plain_message(name: str, message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise _checks.invalid(name, "a dict with a role and a content", message)
    # Templates test whether a field is there, and would print a None.
    fields = {key: value for key, value in message.items() if value is not None}
    if not isinstance(fields.get("role"), str) or not fields["role"]:
        raise _checks.invalid(f"{name}['role']", "a string such as 'system', 'user' or 'assistant'", fields.get("role"))
    only_calls = "content" not in fields and "tool_calls" in fields
    fields["content"] = "" if only_calls else _content(f"{name}['content']", fields.get("content"))
    return dict(_checks.json_data(name, fields))


def _content(name: str, content: object) -> str:
    if isinstance(content, str):
        return content
    if not _checks.is_list(content):
        raise _checks.invalid(name, "a string or a list of parts", content)
    return "".join(_part(f"{name}[{index}]", part) for index, part in enumerate(content))


def _part(name: str, part: object) -> str:
    if not isinstance(part, Mapping) or not isinstance(part.get("type"), str):
        raise _checks.invalid(name, 'a part such as {"type": "text", "text": "Hello"}', part)
    if part["type"] != "text":
        raise ArgumentError(
            f"{name} has the type {part['type']!r}, and this version of Trelliq only supports text. Leave it out."
        )
    return _checks.text(f"{name}['text']", part.get("text"))
