"""Log-probabilities in OpenAI's two forms."""

import asyncio
import codecs
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from trelliq._reply import Reply
from trelliq._server.events import to_json
from trelliq._server.openai.shapes import Candidate, ChatLogprobs, SampledToken, TextLogprobs
from trelliq._tokenizer import Tokenizer

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in, as JSON has no infinity.
_QUICK_SCORES = 512

_Result = TypeVar("_Result")


async def aside_if_long(replies: Iterable[Reply], write: Callable[[], _Result]) -> _Result:
    """Writing many log-probabilities, as for a prompt or a reader that fell behind, would hold up every stream."""
    return await asyncio.to_thread(write) if sum(map(_count_scores, replies)) > _QUICK_SCORES else write()


def _count_scores(reply: Reply) -> int:
    tops = (reply.top_logprobs or reply.prompt_top_logprobs or [None])[-1] or ()
    return (len(reply.logprobs or ()) + len(reply.prompt_logprobs or ())) * (1 + len(tops))


def scored_json(data: object) -> str:
    """Encodes lists an item at a time, as no other thread runs during a call of `to_json`. They may be iterators."""
    if isinstance(data, Mapping):
        return f"{{{','.join([f'{to_json(key)}:{scored_json(value)}' for key, value in data.items()])}}}"
    if isinstance(data, list | Iterator):
        return f"[{','.join([to_json(item) for item in data])}]"
    return to_json(data)


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE


def chat_logprobs(tokenizer: Tokenizer, reply: Reply) -> ChatLogprobs | None:
    """For `scored_json`. The entries are made as they are written, as all at once can take gigabytes."""
    if reply.logprobs is None:
        return None

    @functools.cache
    def spelled(token: int) -> tuple[str, list[int]]:
        data = tokenizer._token_bytes(token)
        return data.decode(errors="backslashreplace"), list(data)

    def candidate(token: int, logprob: float) -> Candidate:
        text, data = spelled(token)
        return {"token": text, "logprob": _finite(logprob), "bytes": data}

    tops = reply.top_logprobs or [{}] * len(reply.token_ids)
    content: Iterator[SampledToken] = (
        {**candidate(token, logprob), "top_logprobs": [candidate(*entry) for entry in top.items()]}
        for token, logprob, top in zip(reply.token_ids, reply.logprobs, tops, strict=True)
    )
    return {"content": content, "refusal": None}


class TextScorer:
    """The log-probabilities of one choice of a text completion, piece by piece."""

    def __init__(self, tokenizer: Tokenizer, *, skips_special: bool, healed: int | None) -> None:
        """`healed` is the prompt's last token, if the reply's first may stand for it."""
        self._tokenizer = tokenizer
        self._skips_special = skips_special
        self._healed = b"" if healed is None else tokenizer._token_bytes(healed)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._characters = 0

    def of_prompt(self, ids: Sequence[int], text: str, reply: Reply) -> TextLogprobs:
        assert reply.prompt_logprobs is not None
        offsets = [min(offset, len(text)) for offset in self._offsets(self._found_in(text.encode(), ids))]
        self._decoder.reset()
        self._characters = len(text)
        return self._listed(ids, reply.prompt_logprobs, reply.prompt_top_logprobs, offsets)

    def of_reply(self, reply: Reply) -> TextLogprobs:
        assert reply.logprobs is not None
        offsets = self._offsets(map(self._added_by, reply.token_ids))
        return self._listed(reply.token_ids, reply.logprobs, reply.top_logprobs, offsets)

    def _found_in(self, text: bytes, ids: Sequence[int]) -> Iterator[bytes]:
        """Each token's share of a prompt's text, which lacks what encoding adds: a BOS, or a word's leading space."""
        position = 0
        for token in ids:
            data = self._tokenizer._token_bytes(token)
            if not text.startswith(data, position):
                data = b"" if self._is_special(token) else data.removeprefix(b" ")
            position += len(data)
            yield data

    def _added_by(self, token: int) -> bytes:
        healed, self._healed = self._healed, b""
        if self._skips_special and self._is_special(token):
            return b""
        return self._tokenizer._token_bytes(token).removeprefix(healed)

    def _is_special(self, token: int) -> bool:
        return self._tokenizer.decode([token], skip_special_tokens=True) != self._tokenizer.decode([token])

    def _offsets(self, shares: Iterable[bytes]) -> list[int]:
        """The tokens of a split character all start where it does."""
        offsets = []
        for data in shares:
            offsets.append(self._characters)
            self._characters += len(self._decoder.decode(data))
        return offsets

    def _listed(
        self,
        ids: Sequence[int],
        logprobs: Sequence[float | None],
        tops: Sequence[dict[int, float] | None] | None,
        offsets: list[int],
    ) -> TextLogprobs:
        return {
            "tokens": [self._name(token) for token in ids],
            "token_logprobs": [None if logprob is None else _finite(logprob) for logprob in logprobs],
            # As at OpenAI, the token itself is always among them.
            "top_logprobs": [
                None if logprob is None else self._by_name((top or {}) | {token: logprob})
                for token, logprob, top in zip(ids, logprobs, tops or [None] * len(ids), strict=True)
            ],
            "text_offset": offsets,
        }

    def _by_name(self, logprobs: dict[int, float]) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, logprob in logprobs.items():
            named.setdefault(self._name(token), _finite(logprob))  # Of two that are spelled alike, the likelier.
        return named

    def _name(self, token: int) -> str:
        data = self._tokenizer._token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def joined(first: TextLogprobs, second: TextLogprobs) -> TextLogprobs:
    return {
        "tokens": first["tokens"] + second["tokens"],
        "token_logprobs": first["token_logprobs"] + second["token_logprobs"],
        "top_logprobs": first["top_logprobs"] + second["top_logprobs"],
        "text_offset": first["text_offset"] + second["text_offset"],
    }
