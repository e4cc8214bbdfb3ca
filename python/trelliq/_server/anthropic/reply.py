"""A reply as a message, whole or in events."""

import secrets
from collections.abc import AsyncGenerator
from typing import Any

from trelliq._server.anthropic.shapes import Ending, MadeBlock, MadeMessage, MessageUsage
from trelliq._server.events import event, to_json
from trelliq._server.replies import Piece
from trelliq._server.tools import arguments_in
from trelliq._server.warming import Answer
from trelliq._turns import Arguments, Call, Part, Reasoning, Text

# Nothing checks it, but clients drop a thinking block that has none.
_SIGNATURE = "dW5zaWduZWQ="
_DELTAS: dict[type[Part], str] = {
    Text: '"type":"text_delta","text"',
    Reasoning: '"type":"thinking_delta","thinking"',
    Arguments: '"type":"input_json_delta","partial_json"',
}


def named_event(kind: str, **fields: Any) -> bytes:
    return event({"type": kind, **fields}, kind)


async def whole_message(replies: Answer, max_tokens: int | None) -> MadeMessage:
    [piece] = await replies.gather()
    runs: list[tuple[Part, list[str]]] = []
    for part in piece.parts:
        if isinstance(part, Call):
            runs.append((part, []))
        elif isinstance(part, Arguments) or (runs and type(part) is type(runs[-1][0])):
            runs[-1][1].append(part.text)
        else:
            runs.append((part, [part.text]))
    content = [_block(first, "".join(texts)) for first, texts in runs]
    return _message(replies, content, _ending(replies, piece, max_tokens))


async def message_events(replies: Answer, max_tokens: int | None) -> AsyncGenerator[bytes, None]:
    blocks = _BlockEvents()
    has_started = False
    async for piece in replies:
        if not has_started:
            # Only now is it known how much of the prompt was cached.
            has_started = True
            message = _message(replies, [], {"stop_reason": None, "stop_sequence": None})
            message["usage"]["output_tokens"] = 0
            yield named_event("message_start", message=message)
        yield b"".join(map(blocks.of, piece.parts))
        if piece.finish:
            last = named_event("message_delta", delta=_ending(replies, piece, max_tokens), usage=_usage(replies))
            yield blocks.close() + last + named_event("message_stop")


class _BlockEvents:
    def __init__(self) -> None:
        self._index = -1
        self._continued_by: type[Part] | None = None
        self._head = ""

    def of(self, part: Part) -> bytes:
        if isinstance(part, Call):
            return self._open(part, Arguments)
        opening = b"" if type(part) is self._continued_by else self._open(part, type(part))
        return opening + f"{self._head}{to_json(part.text)}}}}}\n\n".encode()

    def close(self) -> bytes:
        if self._continued_by is None:
            return b""
        stop = named_event("content_block_stop", index=self._index)
        if self._continued_by is not Reasoning:
            return stop
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        return named_event("content_block_delta", index=self._index, delta=signature) + stop

    def _open(self, first: Part, continued_by: type[Part]) -> bytes:
        closing = self.close()
        self._index += 1
        self._continued_by = continued_by
        self._head = (
            "event: content_block_delta\n"
            f'data: {{"type":"content_block_delta","index":{self._index},"delta":{{{_DELTAS[continued_by]}:'
        )
        return closing + named_event("content_block_start", index=self._index, content_block=_block(first, ""))


def _block(first: Part, text: str) -> MadeBlock:
    if isinstance(first, Call):
        call_id = f"toolu_{secrets.token_hex(12)}"
        return {"type": "tool_use", "id": call_id, "name": first.name, "input": arguments_in(text)}
    if isinstance(first, Reasoning):
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    return {"type": "text", "text": text}


def _message(replies: Answer, content: list[MadeBlock], ending: Ending) -> MadeMessage:
    return {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": replies.served.name,
        "content": content,
        **ending,
        "usage": _usage(replies),
    }


def _usage(replies: Answer) -> MessageUsage:
    """The three counts of input add up to the prompt."""
    usage = replies.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    }


def _ending(replies: Answer, last: Piece, max_tokens: int | None) -> Ending:
    if last.reply.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": last.reply.stop_string}
    if last.finish != "length":
        return {"stop_reason": "tool_use" if last.finish == "tool_calls" else "end_turn", "stop_sequence": None}
    usage = replies.usage
    made = usage.completion_tokens
    is_full = made != max_tokens and usage.prompt_tokens + made >= replies.served.llm.context
    return {"stop_reason": "model_context_window_exceeded" if is_full else "max_tokens", "stop_sequence": None}
