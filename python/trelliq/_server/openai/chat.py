"""Chat completions."""

import functools
import secrets
from collections.abc import AsyncIterator

from fastapi import Response

from trelliq._server.bodies import new_router
from trelliq._server.events import described, to_json
from trelliq._server.openai.chat_request import ChatRequest
from trelliq._server.openai.envelope import Envelope
from trelliq._server.openai.logprobs import aside_if_long, chat_logprobs, scored_json
from trelliq._server.openai.shapes import AssistantMessage, ChatChoice, ChatCompletion, MadeCall
from trelliq._server.replies import Piece, Replies
from trelliq._server.service import CurrentService
from trelliq._tokenizer import Tokenizer
from trelliq._turns import Arguments, Call, Part, Reasoning, Text

_PATH = "/v1/chat/completions"

router = new_router()


@router.post(_PATH, responses=described(ChatCompletion))
async def create_chat_completion(body: ChatRequest, service: CurrentService) -> Response:
    options = body.options(service.served.llm.info)
    replies = await service.chat(body.turn(), options, body.n)
    if body.stream:
        return Envelope(replies, "chatcmpl", "chat.completion.chunk").streamed(
            _chunks(replies, body.n), _PATH, include_usage=body.stream_options.include_usage
        )
    tokenizer = replies.served.llm.tokenizer
    return await Envelope(replies, "chatcmpl", "chat.completion").whole(functools.partial(_choice, tokenizer))


def _new_call(name: str) -> MadeCall:
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": {"name": name, "arguments": ""}}


def _choice(tokenizer: Tokenizer, piece: Piece) -> ChatChoice:
    calls: list[MadeCall] = []
    for part in piece.parts:
        if isinstance(part, Call):
            calls.append(_new_call(part.name))
        elif isinstance(part, Arguments):
            calls[-1]["function"]["arguments"] += part.text
    text = "".join(part.text for part in piece.parts if isinstance(part, Text))
    message: AssistantMessage = {"role": "assistant", "content": None if calls and not text else text, "refusal": None}
    if reasoning := "".join(part.text for part in piece.parts if isinstance(part, Reasoning)):
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    logprobs = chat_logprobs(tokenizer, piece.reply)
    return {"index": piece.choice, "message": message, "logprobs": logprobs, "finish_reason": piece.finish}


class _Deltas:
    """The deltas of one choice, as JSON."""

    def __init__(self) -> None:
        self._call = -1

    def of(self, part: Part) -> str:
        if isinstance(part, Text):
            return f'{{"content":{to_json(part.text)}}}'
        if isinstance(part, Reasoning):
            return f'{{"reasoning_content":{to_json(part.text)}}}'
        if isinstance(part, Arguments):
            return f'{{"tool_calls":[{{"index":{self._call},"function":{{"arguments":{to_json(part.text)}}}}}]}}'
        self._call += 1
        return to_json({"tool_calls": [{"index": self._call, **_new_call(part.name)}]})


def _chunk(index: int, delta: str, logprobs: str = "null", finish: str = "null") -> str:
    return f'{{"index":{index},"delta":{delta},"logprobs":{logprobs},"finish_reason":{finish}}}'


async def _chunks(replies: Replies, n: int) -> AsyncIterator[list[str]]:
    tokenizer = replies.served.llm.tokenizer
    deltas = [_Deltas() for _ in range(n)]
    yield [_chunk(index, '{"role":"assistant","content":""}') for index in range(n)]
    async for piece in replies:
        index = piece.choice
        # A chunk for each part, as clients that meet reasoning and content in one delta may drop either.
        new = [deltas[index].of(part) for part in piece.parts]
        chunks = []
        if piece.reply.logprobs:
            write = functools.partial(scored_json, chat_logprobs(tokenizer, piece.reply))
            logprobs = await aside_if_long([piece.reply], write)
            chunks.append(_chunk(index, new.pop(0) if new else "{}", logprobs))
        chunks += [_chunk(index, delta) for delta in new]
        if piece.finish:
            chunks.append(_chunk(index, "{}", finish=to_json(piece.finish)))
        yield chunks
