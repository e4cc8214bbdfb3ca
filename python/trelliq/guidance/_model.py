"""The object that guidance programs add to."""

import os
from collections.abc import Mapping
from typing import Any

from guidance import models
from guidance._schema import SamplingParams
from guidance.chat import ChatTemplate
from guidance.models._engine import EngineInterpreter

from trelliq._errors import ArgumentError
from trelliq._llm import LLM
from trelliq._load import load
from trelliq.guidance._engine import CursorEngine
from trelliq.guidance._roles import Roles, TemplateInterpreter

_NO_FILTERS = SamplingParams(top_p=None, top_k=None, min_p=None, repetition_penalty=None)


class Model(models.Model):
    """A guidance model whose logits come from Trelliq. Its forks share one engine, and so one prefix cache.

    Args:
        model: A folder, a Hub id or a loaded `trelliq.LLM`.
        echo: Whether to show guidance's widget in a notebook, which needs the logits after every token of a prompt.
        chat_template: A subclass of `guidance.chat.ChatTemplate`, in place of the model's own template.
        template_vars: Variables for the model's own template.
        sampling_params, enable_backtrack, enable_ff_tokens, enable_monitoring: As for guidance's other models.
        options: Go to `trelliq.load`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | LLM,
        *,
        echo: bool = True,
        chat_template: type[ChatTemplate] | None = None,
        template_vars: Mapping[str, Any] | None = None,
        sampling_params: SamplingParams | None = None,
        enable_backtrack: bool = True,
        enable_ff_tokens: bool = True,
        enable_monitoring: bool = True,
        **options: Any,
    ) -> None:
        if chat_template is not None:
            # guidance would take ChatML in place of a text that it doesn't know.
            if not (isinstance(chat_template, type) and issubclass(chat_template, ChatTemplate)):
                raise ArgumentError("chat_template must be a subclass of guidance.chat.ChatTemplate, or left out.")
            if template_vars:
                raise ArgumentError("template_vars is for the model's own template. Leave it or chat_template out.")
        if isinstance(model, LLM) and options:
            raise ArgumentError(f"The model is loaded already, so give {next(iter(options))} to trelliq.load instead.")
        # guidance does the sampling, so a drafter would only take memory.
        llm = model if isinstance(model, LLM) else load(model, **{"draft": "off", "vision": "off", **options})
        roles = Roles(llm.tokenizer, template_vars)
        engine = CursorEngine(
            llm,
            chat_template,
            enable_backtrack=enable_backtrack,
            enable_ff_tokens=enable_ff_tokens,
            enable_monitoring=enable_monitoring and echo,  # Only the widget reads it.
            enable_token_probabilities=echo,
            enable_top_k=echo,
        )
        interpreter = TemplateInterpreter(engine, roles) if chat_template is None else EngineInterpreter(engine)
        super().__init__(interpreter, sampling_params or _NO_FILTERS.copy(), echo)
        self.llm = llm
