"""Text to token ids, and back."""

from typing import Annotated

from pydantic import BaseModel, Field

from trelliq._checks import INT_MAX
from trelliq._server.bodies import Body, new_router
from trelliq._server.errors import Refusal
from trelliq._server.openai.chat_request import Message
from trelliq._server.served import Served
from trelliq._server.service import CurrentService
from trelliq._turns import Turn

# Front ends count texts that are longer than the context, but encoding takes 200 bytes of memory for each character.
_MAX_CHARACTERS = 1 << 22

router = new_router()


class EncodeRequest(Body):
    text: str | list[Message]
    add_bos_token: bool = True
    encode_special_tokens: bool = True


class Encoded(BaseModel):
    tokens: list[int]
    length: int


class DecodeRequest(Body):
    tokens: list[Annotated[int, Field(ge=0, lt=INT_MAX)]]
    decode_special_tokens: bool = True


class Decoded(BaseModel):
    text: str


@router.post("/v1/token/encode")
async def encode(body: EncodeRequest, service: CurrentService) -> Encoded:
    """Messages are put in the chat template, without the start of a reply."""
    text = body.text

    def encode_text(served: Served) -> list[int]:
        assert isinstance(text, str)
        tokenizer = served.llm.tokenizer
        if body.encode_special_tokens or (marked := tokenizer._guard.mark(text)) == text:
            return tokenizer.encode(text, add_special_tokens=body.add_bos_token)
        return tokenizer.encode("", add_special_tokens=body.add_bos_token) + tokenizer._guard.encode(marked)

    if isinstance(text, list):
        turn = Turn(messages=[message.plain() for message in text], add_generation_prompt=False)
        tokens = await service.token_ids(turn)
    elif len(text) > _MAX_CHARACTERS:
        raise Refusal(413, f"text has more than {_MAX_CHARACTERS:,} characters. Split it.", param="text")
    else:
        tokens = await service.in_thread(encode_text)
    return Encoded(tokens=tokens, length=len(tokens))


@router.post("/v1/token/decode")
async def decode(body: DecodeRequest, service: CurrentService) -> Decoded:
    skip = not body.decode_special_tokens
    text = await service.in_thread(lambda served: served.llm.tokenizer.decode(body.tokens, skip_special_tokens=skip))
    return Decoded(text=text)
