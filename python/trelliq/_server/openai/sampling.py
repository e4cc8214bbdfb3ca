"""The sampling and stopping fields of a request, under OpenAI's and TabbyAPI's names."""

import json
from typing import Annotated, Any, cast

from pydantic import AliasChoices, Field, field_validator

from trelliq._checks import INT_MAX
from trelliq._info import ModelInfo
from trelliq._options import Options
from trelliq._server.bodies import Body

_TEMPERATURE_LAST = ("top_k", "top_p", "min_p", "typical_p", "xtc", "temperature")
_SAME_NAMES = (
    "temperature",
    "top_p",
    "min_p",
    "typical_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "xtc_probability",
    "xtc_threshold",
    "adaptive_decay",
    "logit_bias",
    "ignore_eos",
    "token_healing",
    "skip_special_tokens",
)


def aliased(*names: str, default: object = None) -> Any:
    """A field with several names. The first that a request gives counts."""
    return Field(default, validation_alias=AliasChoices(*names), description=f"Also {', '.join(names[1:])}.")


class SamplingFields(Body):
    """What is left out comes from the model's generation_config.json, or is off."""

    max_tokens: Annotated[int, Field(ge=-1)] | None = aliased("max_tokens", "max_completion_tokens", "max_length")
    min_tokens: int = aliased("min_tokens", "min_length", default=0)
    stop: list[str | int] = aliased("stop", "stop_sequence", default=[])
    banned_strings: list[str] = Field([])
    banned_tokens: list[int] = aliased("banned_tokens", "custom_token_bans", default=[])
    ban_eos_token: bool = False
    ignore_eos: bool | None = None
    token_healing: bool | None = None
    skip_special_tokens: bool | None = None
    loop_detect_window: int | None = Field(None, ge=0, le=INT_MAX)

    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    logit_bias: dict[int, float] | None = None
    repetition_penalty: float | None = aliased("repetition_penalty", "rep_pen")
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    penalty_range: int = aliased(
        "penalty_range", "repetition_range", "repetition_penalty_range", "rep_pen_range", default=-1
    )
    repetition_decay: int = Field(0, ge=0, le=INT_MAX)
    dry_multiplier: float = 0
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_range: int = aliased("dry_range", "dry_penalty_last_n", default=0)
    dry_sequence_breakers: list[str] | None = None
    temperature: float | None = None
    temperature_last: bool = False
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = aliased("typical_p", "typical")
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    adaptive_target: float = 1
    adaptive_decay: float | None = None

    json_schema: dict[str, Any] | str | None = None
    regex_pattern: str | None = None
    grammar_string: str | None = None

    @field_validator("stop", "banned_strings", mode="before", json_schema_input_type=str | list[str | int])
    @classmethod
    def _listed(cls, value: object) -> object:
        items = [value] if isinstance(value, str) else value
        return [item for item in items if item != ""] if isinstance(items, list) else items

    @field_validator("banned_tokens", mode="before", json_schema_input_type=str | list[int])
    @classmethod
    def _split_ids(cls, value: object) -> object:
        return [item for item in value.split(",") if item.strip()] if isinstance(value, str) else value

    @field_validator("dry_sequence_breakers", mode="before", json_schema_input_type=str | list[str] | None)
    @classmethod
    def _split_breakers(cls, value: object) -> object:
        """SillyTavern sends what its user typed: a JSON list, with or without its brackets, or plain commas."""
        if isinstance(value, str):
            try:
                items = json.loads(value if value.lstrip().startswith("[") else f"[{value}]")
            except (ValueError, RecursionError):
                items = [None]
            value = items if all(isinstance(item, str) for item in items) else value.split(",")
        return cls._listed(value)

    def options(self, info: ModelInfo) -> Options:
        """Front ends send every field, with a value such as -1, 0 or "" for off. Those are left out here."""
        # Some clients write "no limit" as their language's largest integer.
        max_tokens = min(self.max_tokens, INT_MAX) if self.max_tokens and self.max_tokens > 0 else None
        options: dict[str, Any] = {name: getattr(self, name) for name in _SAME_NAMES} | {
            "max_tokens": max_tokens,
            "min_tokens": self.min_tokens if max_tokens is None else min(self.min_tokens, max_tokens),
            "stop": self.stop,
            "banned_strings": self.banned_strings,
            "banned_tokens": [*self.banned_tokens, *(info.eos_tokens if self.ban_eos_token else ())],
            "loop_window": (self.loop_detect_window or 0) if self.ban_eos_token else self.loop_detect_window,
            "seed": None if self.seed in (None, -1) else self.seed % 2**64,
            "penalty_range": None if self.penalty_range < 0 else self.penalty_range,
            "penalty_decay": self.repetition_decay,
            "top_k": None if self.top_k is None else max(self.top_k, 0),
            "adaptive_target": None if self.adaptive_target < 0 else self.adaptive_target,
            "sampler_order": _TEMPERATURE_LAST if self.temperature_last else None,
            "json_schema": self.json_schema or None,
            "regex": self.regex_pattern or None,
            "grammar": self.grammar_string if self.grammar_string and self.grammar_string.strip() else None,
        }
        if self.dry_multiplier:
            options |= {
                "dry_multiplier": self.dry_multiplier,
                "dry_base": self.dry_base,
                "dry_allowed_length": self.dry_allowed_length,
                "dry_range": self.dry_range if self.dry_range > 0 else None,
                "dry_breakers": self.dry_sequence_breakers,
            }
        return cast(Options, {name: value for name, value in options.items() if value is not None})
