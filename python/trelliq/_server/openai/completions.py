"""Text completions."""

import functools
from collections.abc import AsyncIterator
from typing import Annotated, cast

from fastapi import Response
from pydantic import Field, StrictInt

from trelliq._info import ModelInfo
from trelliq._options import Options
from trelliq._server.bodies import new_router
from trelliq._server.errors import Refusal
from trelliq._server.events import described, to_json
from trelliq._server.openai.envelope import Envelope
from trelliq._server.openai.logprobs import TextScorer, aside_if_long, joined, scored_json
from trelliq._server.openai.requests import GenerationRequest
from trelliq._server.openai.shapes import TextChoice, TextCompletion
from trelliq._server.replies import Piece, Replies
from trelliq._server.service import CurrentService

_PATH = "/v1/completions"

router = new_router()


class CompletionRequest(GenerationRequest):
    prompt: str | list[str] | list[StrictInt] | list[list[StrictInt]]
    echo: bool = False
    logprobs: Annotated[StrictInt, Field(ge=0)] | bool | None = None
    add_bos_token: bool = True
    suffix: str = Field("", description="Refused: write the model's fill-in-the-middle tokens in the prompt.")
    best_of: int = Field(1, description="Refused above n.")

    def prompts(self) -> list[str | list[int]]:
        if self.prompt == []:
            raise Refusal(400, "prompt is an empty list. Give a text, token ids or a list of those.", param="prompt")
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return cast(list[str | list[int]], [self.prompt] if is_one else self.prompt)

    def options(self, info: ModelInfo) -> Options:
        if self.suffix:
            raise Refusal(
                400, "suffix isn't served. Write the model's fill-in-the-middle tokens in the prompt.", param="suffix"
            )
        if self.best_of > self.n:
            raise Refusal(400, "best_of isn't served. Ask for n choices with logprobs, and pick one.", param="best_of")
        options = super().options(info)
        if self.logprobs is not None and self.logprobs is not False:
            options |= {"logprobs": True, "top_logprobs": int(self.logprobs), "prompt_logprobs": self.echo}
        # Otherwise 0 fills the context, as in TabbyAPI.
        if self.echo and self.max_tokens == 0:
            options |= {"max_tokens": 0, "min_tokens": 0}
        return options


class _Choice:
    """Writes one choice, from its pieces or from the whole."""

    def __init__(self, body: CompletionRequest, replies: Replies, prompt: str | list[int], ids: list[int]) -> None:
        self._llm = replies.served.llm
        self._ids = ids
        self._echo = prompt if body.echo else None
        self._skips_special = body.skip_special_tokens is not False
        self._healed = ids[-1] if body.token_healing else None
        self._scorer: TextScorer | None = None

    def next(self, piece: Piece) -> TextChoice:
        reply, echoed, logprobs = piece.reply, "", None
        if self._echo is not None:
            echoed = self._echo if isinstance(self._echo, str) else self._llm.tokenizer.decode(self._echo)
            self._echo = None
        if reply.logprobs is not None:
            if self._scorer is None:
                self._scorer = TextScorer(self._llm.tokenizer, skips_special=self._skips_special, healed=self._healed)
            if reply.prompt_logprobs is None:
                logprobs = self._scorer.of_reply(reply)
            else:
                logprobs = joined(self._scorer.of_prompt(self._ids, echoed, reply), self._scorer.of_reply(reply))
        return {"index": piece.choice, "text": echoed + reply.text, "logprobs": logprobs, "finish_reason": piece.finish}

    def whole(self, piece: Piece) -> TextChoice:
        choice = self.next(piece)
        if (logprobs := choice["logprobs"]) is not None:
            # The tokens of a stop string lie past the end.
            logprobs["text_offset"] = [min(offset, len(choice["text"])) for offset in logprobs["text_offset"]]
        return choice


@router.post(_PATH, responses=described(TextCompletion))
async def create_completion(body: CompletionRequest, service: CurrentService) -> Response:
    prompts, options = body.prompts(), body.options(service.served.llm.info)
    replies = await service.complete(prompts, options, body.n, add_special_tokens=body.add_bos_token)
    choices = [
        _Choice(body, replies, prompts[index // body.n], prompt.token_ids)
        for index, prompt in enumerate(replies.prompts)
    ]
    envelope = Envelope(replies, "cmpl", "text_completion")
    if body.stream:
        return envelope.streamed(_chunks(replies, choices), _PATH, include_usage=body.stream_options.include_usage)
    return await envelope.whole(lambda piece: choices[piece.choice].whole(piece))


async def _chunks(replies: Replies, choices: list[_Choice]) -> AsyncIterator[list[str]]:
    def scored(piece: Piece) -> str:
        return scored_json(choices[piece.choice].next(piece))

    async for piece in replies:
        if piece.reply.logprobs is not None:
            yield [await aside_if_long([piece.reply], functools.partial(scored, piece))]
            continue
        choice = choices[piece.choice].next(piece)
        if piece.finish:
            yield [to_json(choice)]
        elif choice["text"]:
            # Nearly every chunk is this one, and a string alone encodes several times faster than a dict.
            yield [f'{{"index":{piece.choice},"text":{to_json(choice["text"])},"logprobs":null,"finish_reason":null}}']
