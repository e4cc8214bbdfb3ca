"""Rewrites a conversation, as clients send it, into one that a given template renders."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trelliq import _checks
from trelliq._turns.formats import Format, to_json
from trelliq._turns.habits import Habits, Message
from trelliq._turns.values import as_object

_RESULT_ROLES = ("tool", "function")
_NO_RESULT = "[The call has no result.]"


def normalized(messages: object) -> Any:
    """With objects for arguments, an id for each call, and results named and in the order of their calls.

    What isn't a message is left for `plain_messages` to refuse.
    """
    if not _checks.is_list(messages) or not all(isinstance(message, Mapping) for message in messages):
        return messages
    result: list[Message] = []
    calls: list[Message] = []
    for is_result, group in itertools.groupby(enumerate(messages), lambda item: item[1].get("role") in _RESULT_ROLES):
        if is_result:
            result += _results([message for _, message in group], calls)
            continue
        calls = []
        for index, given in group:
            result.append(message := _message(index, given))
            if message.get("role") == "assistant":
                calls += message.get("tool_calls", [])
            else:
                calls = []
    return result


def _message(index: int, given: Mapping[str, Any]) -> Message:
    message = dict(given)
    if message.get("role") == "developer":
        message["role"] = "system"
    if message.get("role") == "assistant" and message.get("content") is None:
        message["content"] = ""
    if (reasoning := message.get("reasoning_content")) is not None:
        _checks.text(f"messages[{index}]['reasoning_content']", reasoning)
    # Some templates take an empty list for a call.
    if (calls := message.pop("tool_calls", None)) and message.get("role") == "assistant":
        name = f"messages[{index}]['tool_calls']"
        if not _checks.is_list(calls):
            raise _checks.invalid(name, "a list of calls", calls)
        message["tool_calls"] = [_call(f"{name}[{at}]", call, f"call_{index}_{at}") for at, call in enumerate(calls)]
    return message


def _call(name: str, call: object, spare_id: str) -> Message:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise _checks.invalid(name, 'a call such as {"id": ..., "function": {"name": ..., "arguments": ...}}', call)
    given = function.get("arguments")
    arguments = given if isinstance(given, Mapping) else as_object(given) if isinstance(given, str) else None
    if arguments is None:
        # Refusing a call that was once cut off would end the conversation for good.
        arguments = {} if given is None or not str(given).strip() else {"arguments": given}
    id_ = _checks.text(f"{name}['id']", call.get("id") or spare_id)
    return {"id": id_, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _results(results: list[Mapping[str, Any]], calls: list[Message]) -> list[Message]:
    """One for each call up to the last that has any, as most templates show no ids. Those without a call follow."""
    places = {call["id"]: place for place, call in enumerate(calls)}
    placed: dict[int, Message] = {}
    unknown: list[Message] = []
    repeated: list[Message] = []
    for given in results:
        id_ = given.get("tool_call_id")
        result = {**given, "role": "tool", "content": "" if given.get("content") is None else given["content"]}
        if not isinstance(id_, str) or id_ not in places or len(places) < len(calls):
            unknown.append(result)
        elif placed.setdefault(places[id_], result) is not result:
            repeated.append(result)
    free = [place for place in range(len(calls)) if place not in placed]
    placed.update(zip(free, unknown, strict=False))
    orphans = unknown[len(free) :] + repeated
    answers = [
        placed.get(place, {"role": "tool", "content": _NO_RESULT})
        | {"tool_call_id": call["id"], "name": call["function"]["name"]}
        for place, call in enumerate(calls if orphans else calls[: max(placed) + 1])
    ]
    return answers + orphans


def describe_tools(tools: Sequence[Mapping[str, Any]], row: Format) -> str:
    """For a template that doesn't."""
    listed = "\n".join(to_json(tool["function"]) for tool in tools)
    example = row.write([("tool_name", {"argument_name": "value"})])
    return (
        f"You can use these tools, each given with the JSON schema of its arguments:\n{listed}\n\n"
        f"To use one, write a call in exactly this form:\n{example}\n"
        "End your turn after your calls, and their results will follow. If you need no tool, just answer."
    )


def adapted(
    messages: list[Message], habits: Habits, row: Format, *, native: bool, listed: bool, instructions: str
) -> list[Message]:
    """Takes plain messages. Unless `native`, calls and results become text. Pictures keep their order.

    The tools are `listed` if the template is given them.
    """
    messages = list(_replies(messages, habits))
    messages = list(_native(messages, habits) if native else _as_text(messages, row))
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    rest = [
        message | {"role": "user"} if message["role"] == "system" and not habits.takes_later_system else message
        for message in messages[len(leading) :]
    ]
    system = _merged([*leading, *[{"role": "system", "content": instructions}] * bool(instructions)])
    if system and not _shows_system(rest, habits):
        system, rest = [], _with_system(system[0], rest, habits)
    roles = [message["role"] for message in rest]
    if ("user" not in roles and habits.needs_user) or (listed and roles[:1] != ["user"] and habits.needs_user_first):
        rest = [{"role": "user", "content": ""}, *rest]
    if habits.alternates:
        rest = list(_alternating(rest, habits))
    return [_for_template(message, habits) for message in system + rest]


def _shows_system(rest: list[Message], habits: Habits) -> bool:
    last = rest[-1]["role"] if rest else None
    if habits.puts_system_last:
        return last == "user"
    return habits.keeps_system_after_results if last == "tool" else habits.takes_system


def _with_system(system: Message, rest: list[Message], habits: Habits) -> list[Message]:
    """In a user's message: the one where the template had it a turn ago, so that the cache still serves."""
    users = [index for index, message in enumerate(rest) if message["role"] == "user"]
    at = users[-1] if users and habits.puts_system_last else 0
    host = rest[at : at + 1] if at in users else []
    return [*rest[:at], *_merged([system | {"role": "user"}, *host]), *rest[at + len(host) :]]


def _replies(messages: list[Message], habits: Habits) -> Iterator[Message]:
    """Some clients send each call of a reply as a message, but a template looks for them in the one before results."""
    for role, given in _runs(messages):
        run = given
        if role == "assistant" and any("tool_calls" in message for message in run[:-1]):
            calls = [call for message in run for call in message.get("tool_calls", [])]
            reasoning = _joined([message.get("reasoning_content") for message in run], "\n\n")
            run = [_merged(run)[0] | {"tool_calls": calls, "reasoning_content": reasoning}]
        # A reply is empty if it was cut off in its reasoning. Refusing it would end the conversation for good.
        if role == "assistant" and not habits.takes_empty_reply:
            run = [message for message in run if message["content"] or "tool_calls" in message]
        yield from run


def _joined(contents: list[Any], separator: str) -> Any:
    contents = [content for content in contents if content]
    if all(isinstance(content, str) for content in contents):
        return separator.join(contents)
    spaced = [item for content in contents for item in (separator, content) if item][bool(separator) :]
    return [part for item in spaced for part in ([{"type": "text", "text": item}] if isinstance(item, str) else item)]


def _merged(messages: list[Message]) -> list[Message]:
    """At most one message, with the fields of the last."""
    return [last | {"content": _joined([message["content"] for message in messages], "\n\n")} for last in messages[-1:]]


def _runs(messages: list[Message]) -> Iterator[tuple[str, list[Message]]]:
    return ((role, list(run)) for role, run in itertools.groupby(messages, lambda message: message["role"]))


def _results_as_text(results: list[Message]) -> Message:
    wrapped = [_joined(["<tool_response>\n", result["content"], "\n</tool_response>"], "") for result in results]
    return {"role": "user", "content": _joined(wrapped, "\n")}


def _as_text(messages: list[Message], row: Format) -> Iterator[Message]:
    for role, run in _runs(messages):
        for message in [_results_as_text(run)] if role == "tool" else run:
            if "tool_calls" not in message:
                yield message
                continue
            functions = [call["function"] for call in message["tool_calls"]]
            calls = row.write((function["name"], function["arguments"]) for function in functions)
            fields = {key: value for key, value in message.items() if key != "tool_calls"}
            yield fields | {"content": _joined([message["content"], calls], "\n")}


def _native(messages: list[Message], habits: Habits) -> Iterator[Message]:
    runs = list(_runs(messages))
    calls: list[Message] = []
    for role, run in runs:
        if role != "tool":
            yield from run[:-1]
            calls = run[-1].get("tool_calls", [])
            yield run[-1] | {"tool_calls": calls[:1]} if calls and not habits.shows_parallel_calls else run[-1]
            continue
        # A result whose call the client has dropped is one that templates refuse.
        results, orphans = run[: len(calls)], run[len(calls) :]
        pictures: list[Message] = []
        for index, result in enumerate(results):
            if index and not habits.shows_parallel_calls:
                yield {"role": "assistant", "content": "", "tool_calls": [calls[index]]}
            if isinstance(parts := result["content"], list) and not habits.shows_pictures_in_results:
                pictures += [part for part in parts if "text" not in part]
                yield result | {"content": "".join(part.get("text", "") for part in parts)}
            else:
                yield result
        if pictures:
            yield {"role": "user", "content": [{"type": "text", "text": "The tool's result shows:"}, *pictures]}
        if orphans:
            yield _results_as_text(orphans)


def _alternating(messages: list[Message], habits: Habits) -> Iterator[Message]:
    """Templates that insist on taking turns count neither calls nor results."""
    expected, before = "user", ""
    for role, run in _runs(messages):
        counted = role == "user" or (role == "assistant" and "tool_calls" not in run[-1])
        if role == "assistant" and expected == "user":
            yield {"role": "user", "content": ""}
            expected = "assistant"
        elif role == "user" and expected == "assistant" and not (before == "tool" and habits.takes_user_after_results):
            yield {"role": "assistant", "content": "OK."}
        if counted:
            expected = "assistant" if role == "user" else "user"
        before = role
        yield from _merged(run) if role in ("user", "assistant") else run


def _for_template(given: Message, habits: Habits) -> Message:
    message = dict(given)
    if (reasoning := message.pop("reasoning_content", None)) and (field := habits.reasoning_field):
        if field == "content":
            message["content"] = _joined([[{"type": "thinking", "thinking": reasoning}], message["content"]], "")
        # gpt-oss has one place for both, and refuses to choose.
        elif field != "thinking" or not (message["content"] and "tool_calls" in message):
            message[field] = reasoning
    if "tool_call_id" in message:
        message["tool_call_id"] = _id(message["tool_call_id"], habits)
    if "tool_calls" in message:
        # Where there is room for only one, the results need their calls more than the words before those.
        message["content"] = (habits.shows_calls_after_text and message["content"]) or habits.style.no_content
        message["tool_calls"] = [_call_for_template(call, habits) for call in message["tool_calls"]]
    return message


def _call_for_template(call: Message, habits: Habits) -> Message:
    function = call["function"]
    if habits.style.arguments_as_text:
        function = function | {"arguments": to_json(function["arguments"])}
    return call | {"id": _id(call["id"], habits), "function": function}


def _id(given: object, habits: Habits) -> str:
    """Mistral's templates take only nine letters and digits. A hash is the same each turn, which the cache needs."""
    text = str(given)
    if habits.takes_any_id or (len(text) == 9 and text.isascii() and text.isalnum()):
        return text
    return hashlib.sha256(text.encode()).hexdigest()[:9]
