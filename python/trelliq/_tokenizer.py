"""Text and messages to token ids, and back."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trelliq import _checks, _files
from trelliq._errors import ArgumentError, CheckpointError, ContextError
from trelliq._media import Media, Picture, Prompt
from trelliq._media.markers import Markers
from trelliq._messages import Messages, Tools, plain_messages, plain_tools

_QUICK_TO_ENCODE = 200_000  # Characters.


class Tokenizer:
    """A model's tokenizer and chat template, found at `LLM.tokenizer`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        # Imported here, the libraries load while the weights do.
        from trelliq._control_tokens import ControlTokenGuard
        from trelliq._template import ChatTemplate
        from trelliq._vocabulary import named_tokens, read_backend

        folder = Path(folder)
        config = _files.read_object(folder / "tokenizer_config.json")
        self._named_tokens = named_tokens(folder, config)
        self._backend = read_backend(folder, config, self._named_tokens)
        self._markers = Markers(_processor_tokens(folder) | self._named_tokens, self._backend.id_to_token)
        self._guard = ControlTokenGuard(self._backend, self._markers.reserved)
        self._template = ChatTemplate(folder, config)
        # SentencePiece gives every word a leading space, and its decoder drops the first one of a text.
        decoder = self._backend.decoder
        self._strips_leading_space: bool = decoder is not None and decoder.decode(["▁a"]) == "a"

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of raw text, in which control tokens are recognized. The special tokens added are such as a BOS."""
        text = _checks.text("text", text)
        add_special_tokens = _checks.flag("add_special_tokens", add_special_tokens)
        from trelliq._vocabulary import ids_of

        try:
            return ids_of(self._backend, text, add_special_tokens)
        except Exception as error:  # The library raises nothing more specific.
            raise CheckpointError(f"tokenizer.json can't encode this text: {error}. Download it again.") from None

    def encode_chat(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        template_vars: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> list[int]:
        """The ids of messages in the model's chat template. A control token inside a message stays ordinary text."""
        return self._encode_chat(messages, tools, template_vars, add_generation_prompt, _already_encoded).token_ids

    def _encode_chat(
        self,
        messages: Messages,
        tools: Tools | None,
        template_vars: Mapping[str, Any] | None,
        add_generation_prompt: bool,
        encode_pictures: Callable[[list[Picture]], list[Media]],
        *,
        context: int | None = None,
    ) -> Prompt:
        plain, pictures = plain_messages(messages)
        variables, is_marked = self._variables(plain, tools, template_vars, add_generation_prompt)
        # First, as the template of a model that takes no pictures would fail on them with a worse message.
        media = encode_pictures(pictures)
        text = self._render(variables)
        if context is not None:
            self._check_could_fit(context, text)
        text = self._markers.expand(text, media, from_template=True)
        return Prompt(self._encode_marked(text, is_marked), media)

    def _variables(
        self,
        plain: list[dict[str, Any]],
        tools: Tools | None,
        template_vars: Mapping[str, Any] | None,
        add_generation_prompt: bool,
    ) -> tuple[dict[str, Any], bool]:
        """What the template is given, and whether the guard has marked any of it."""
        data = {
            "documents": None,
            **_plain_variables(template_vars),
            "messages": plain,
            "tools": plain_tools(tools),
            "add_generation_prompt": _checks.flag("add_generation_prompt", add_generation_prompt),
        }
        # A caller who sets bos_token or its like means the token.
        marked = {
            name: value if name in self._named_tokens else self._guard.mark(value) for name, value in data.items()
        }
        for message in marked["messages"]:
            if isinstance(message.get("content"), list):
                self._guard.separate(message["content"])
        return self._named_tokens | marked, marked != data

    def _render(self, variables: Mapping[str, Any]) -> str:
        return _checks.text("The chat template's output", self._template.render(variables))

    def _encode_marked(self, text: str, is_marked: bool) -> list[int]:
        return self._guard.encode(text) if is_marked else self.encode(text, add_special_tokens=False)

    def _encode_within(self, context: int, text: str, media: list[Media], add_special_tokens: bool) -> list[int]:
        self._check_could_fit(context, text)
        return self.encode(
            self._markers.expand(text, media, from_template=False), add_special_tokens=add_special_tokens
        )

    def _check_could_fit(self, context: int, text: str) -> None:
        """Refuses at once what would take long, and much memory, to encode and then be refused."""
        if len(text) <= max(_QUICK_TO_ENCODE, 8 * context):
            return
        tokens = 0
        for start in range(0, len(text), _QUICK_TO_ENCODE):
            # Cutting the text adds a few tokens, which the factor more than allows for.
            tokens += len(self.encode(text[start : start + _QUICK_TO_ENCODE], add_special_tokens=False))
            if tokens > 2 * context and start + _QUICK_TO_ENCODE < len(text):
                about = tokens * len(text) // (start + _QUICK_TO_ENCODE)
                raise ContextError(
                    f"The prompt has about {about} tokens, in {len(text)} characters, but the context holds {context}. "
                    "Shorten the prompt, or load the model with a larger context."
                )

    @functools.cached_property
    def _token_bytes(self) -> Callable[[int], bytes]:
        """Gives what a token adds to a text, which may be part of a character. A special one is spelled out."""
        from trelliq._vocabulary import token_speller

        return token_speller(self._backend)

    def decode(self, ids: _checks.TokenIds, *, skip_special_tokens: bool = False) -> str:
        """The text of ids. One that the tokenizer lacks, as in a padded vocabulary, gives no text."""
        checked = _checks.token_ids("ids", ids, _checks.INT_MAX)
        skip = _checks.flag("skip_special_tokens", skip_special_tokens)
        return str(self._backend.decode(checked, skip_special_tokens=skip))


def _processor_tokens(folder: Path) -> dict[str, str]:
    """Pixtral's processor names tokens of its own. If the file is damaged, the model refuses pictures and says so."""
    try:
        config = _files.read_object(folder / "processor_config.json")
    except CheckpointError:
        return {}
    return {name: text for name, text in config.items() if name.endswith("_token") and isinstance(text, str)}


def _already_encoded(pictures: list[Picture]) -> list[Media]:
    media = []
    for picture in pictures:
        if not isinstance(picture.source, Media):
            raise ArgumentError(f"{picture.name} is a picture, whose tokens need the model. Use LLM.prompt.")
        media.append(picture.source)
    return media


def _plain_variables(variables: object) -> dict[str, Any]:
    if variables is None:
        return {}
    if not isinstance(variables, Mapping):
        raise _checks.invalid("template_vars", 'a dict such as {"enable_thinking": False}', variables)
    for name in ("messages", "tools", "add_generation_prompt"):
        if name in variables:
            raise ArgumentError(f"template_vars can't set {name!r}, which is an argument of its own.")
    return dict(_checks.json_data("template_vars", variables))
