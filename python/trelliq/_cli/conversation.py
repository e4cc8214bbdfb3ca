"""The turns of `trelliq chat`: fitting them in the context, and printing the replies."""

import sys
from collections.abc import Mapping
from typing import Any, TypeAlias

from trelliq._llm import LLM
from trelliq._media import FrameOptions, Media
from trelliq._options import Options
from trelliq._reply import Reply
from trelliq._terminal import note, printable

_Message: TypeAlias = dict[str, Any]


class Conversation:
    def __init__(
        self,
        llm: LLM,
        system: str | None,
        options: Options,
        variables: Mapping[str, Any],
        frames: FrameOptions,
        *,
        timings: bool,
    ) -> None:
        self._llm = llm
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._options = options
        self._variables = variables
        self._frames = frames
        self._timings = timings
        self._attached: list[Media] = []  # For the next question.
        self._history: list[_Message] = []  # Questions and answers, in pairs.

    def check(self) -> None:
        """Raises now what would spoil every turn: a bad option, or a missing template."""
        messages = [*self._system, {"role": "user", "content": "Hello"}]
        self._llm.chat(messages, template_vars=self._variables, **self._options | {"max_tokens": 0})

    def clear(self) -> None:
        self._history = []
        self._attached = []

    def attach(self, kind: str, path: str) -> Media:
        """Encodes the file now, so that later turns need neither it nor a place in the cache."""
        if kind == "image":
            media = self._llm.encode_image(path)
        else:
            media = self._llm.encode_video(path, fps=self._frames.fps, max_frames=self._frames.max_frames)
        self._attached.append(media)
        return media

    def answer(self, text: str) -> None:
        """Prints the reply as it comes. If Ctrl-C cuts it short, the conversation keeps what was said."""
        pictures = [{"type": media.kind, media.kind: media} for media in self._attached]
        self._attached = []  # If they are too many for the context, they mustn't spoil every later question.
        question: _Message = {"role": "user", "content": [*pictures, {"type": "text", "text": text}]}
        history = self._history_that_fits(question)
        messages = [*self._system, *history, question]
        pieces: list[Reply] = []
        with self._llm.stream(messages, template_vars=self._variables, **self._options) as stream:
            if forgotten := (len(self._history) - len(history)) // 2:
                note(f"The context is nearly full, so the oldest {_count(forgotten, 'exchange')} will be forgotten.")
            on_terminal = sys.stdout is not None and sys.stdout.isatty()
            try:
                for piece in stream:
                    pieces.append(piece)
                    print(printable(piece.text) if on_terminal else piece.text, end="", flush=True)
            finally:
                if reply := "".join(piece.text for piece in pieces):
                    self._history = [*history, question, {"role": "assistant", "content": reply}]
                print(flush=True)
        self._report(pieces[-1], sum(len(piece.token_ids) for piece in pieces))

    def _history_that_fits(self, question: _Message) -> list[_Message]:
        """The latest exchanges that leave room for a reply."""
        context = self._llm.context
        room = min(self._options.get("max_tokens") or context, context // 4)
        history = self._history
        while history:
            messages = [*self._system, *history, question]
            if len(self._llm.tokenizer.encode_chat(messages, template_vars=self._variables)) + room <= context:
                break
            history = history[2:]
        return history

    def _report(self, last: Reply, tokens: int) -> None:
        if last.finish_reason == "length" and tokens != self._options.get("max_tokens"):
            note(f"The reply was cut short: the context of {self._llm.context:,} tokens is full.")
        if self._timings and tokens:
            cached = f"({last.cached_tokens:,} cached) " if last.cached_tokens else ""
            prompt = f"{_count(last.prompt_tokens, 'prompt token')} {cached}in {last.first_token_seconds:.2f} s"
            rate = f" at {(tokens - 1) / last.decode_seconds:,.1f} tokens/s" if last.decode_seconds > 0 else ""
            drafts = f"; {last.accepted_drafts:,} of {_count(last.proposed_drafts, 'draft')} accepted"
            note(f"[{prompt}; {_count(tokens, 'token')}{rate}{drafts if last.proposed_drafts else ''}]")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
