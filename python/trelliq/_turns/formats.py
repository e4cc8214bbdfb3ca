"""How each family of models writes tool calls and reasoning. The parser, the grammars and the prompts all read this."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

# What a pattern may leave open.
FIELDS = re.compile(r"(\{(?:name|key|flag|id)\})")
NAME_CHARACTER = r'[^\s<>"\[\]{}]'
KEY_CHARACTER = r'[^<>"\n]'
# Models are free with whitespace, so it is optional, except for a space that sets a word apart.
OPTIONAL_SPACE = re.compile(r"(\n+| (?![a-z]))")


@dataclass(frozen=True)
class Thinking:
    start: str
    end: str
    resume: str = ""
    """What always follows the end."""


THINK = Thinking("<think>", "</think>")


@dataclass(frozen=True)
class Tags:
    """Arguments written one by one, with strings as they are and other values as JSON."""

    start: str
    """It has the {key}, and may have a {flag} that says whether the value is a string."""
    end: str
    padding: str = ""
    """On both sides of a value, and no part of it."""
    gap: str = "\n"


@dataclass(frozen=True, kw_only=True)
class Format:
    """A reply's calls are `start`, then calls with `gap` between them, then `end`.

    A call is `before`, its name, `after`, its arguments and `close`. Where a field has several spellings, the first is
    the usual one. The arguments are a JSON object, unless there are `tags` or a `quote`.
    """

    name: str
    start: str = ""
    before: tuple[str, ...] = ("",)
    after: tuple[str, ...] = ("",)
    close: tuple[str, ...] = ("",)
    gap: str = "\n"
    end: str = ""
    envelope: str = ""
    """If set, a call is one JSON object with a "name", and its arguments under this key."""
    tags: Tags | None = None
    quote: str = ""
    """If set, the arguments are like JSON with bare keys, and strings as they are between two of these."""
    parallel: bool = True
    unmarked: bool = False
    """No marker sets calls apart from text, so only a reply that starts with one has any."""
    thinking: Thinking = THINK
    frames: tuple[str, ...] = ()
    """Markers that only divide a reply into messages. The first starts an answer."""
    stops: tuple[str, ...] = ()
    """Tokens that end a reply, whether or not the model's files say so."""

    @property
    def triggers(self) -> list[str]:
        """The texts that show that calls begin."""
        openings = [self.start + before for before in self.before]
        return list(dict.fromkeys(OPTIONAL_SPACE.split(opening)[0] for opening in openings))

    @property
    def call_syntax(self) -> str:
        """All that is fixed in calls, to look for tokens in."""
        tags = [self.tags.start, self.tags.end] if self.tags else []
        return " ".join([self.start, *self.before, *self.after, *self.close, self.end, self.quote, *tags])

    def write(self, calls: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
        return self.start + self.gap.join(self._call(*call) for call in calls) + self.end

    def _call(self, name: str, arguments: Mapping[str, Any]) -> str:
        if self.envelope:
            body = to_json({"name": name, self.envelope: arguments})
        elif self.tags:
            body = name + self.after[0] + "".join(_tagged(self.tags, *item) for item in arguments.items())
        else:
            body = name + self.after[0] + (_quoted(self.quote, arguments) if self.quote else to_json(arguments))
        return self.before[0] + body + self.close[0]


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _tagged(tags: Tags, key: str, value: object) -> str:
    start = tags.start.replace("{flag}", to_json(isinstance(value, str))).replace("{key}", key)
    text = value if isinstance(value, str) else to_json(value)
    return start + tags.padding + text + tags.padding + tags.end + tags.gap


def _quoted(quote: str, value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_quoted(quote, item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_quoted(quote, item) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else to_json(value)


def _deepseek(words: str) -> str:
    return f"<\uff5c{words.replace(' ', '▁')}\uff5c>"


def _dsml(name: str, block: str) -> Format:
    mark = "\uff5cDSML\uff5c"
    return Format(
        name=name,
        start=f"<{mark}{block}>\n",
        before=(f'<{mark}invoke name="',),
        after=('">\n',),
        tags=Tags(f'<{mark}parameter name="{{key}}" string="{{flag}}">', f"</{mark}parameter>"),
        close=(f"</{mark}invoke>",),
        end=f"\n</{mark}{block}>",
    )


HERMES = Format(
    name="hermes",
    before=("<tool_call>\n",),
    envelope="arguments",
    close=("\n</tool_call>", "}\n</tool_call>"),  # Models miscount their braces.
)
_MISTRAL_THINKING = Thinking("[THINK]", "[/THINK]")
_DEEPSEEK = Format(
    name="deepseek_v3_1",
    start=_deepseek("tool calls begin"),
    before=(_deepseek("tool call begin"),),
    after=(_deepseek("tool sep"),),
    close=(_deepseek("tool call end"),),
    gap="",
    end=_deepseek("tool calls end"),
)
_ROWS = (
    HERMES,
    Format(
        name="qwen_xml",
        before=("<tool_call>\n<function=", "<function="),  # Qwen3-Coder often leaves out the outer tag.
        after=(">\n",),
        tags=Tags("<parameter={key}>", "</parameter>", padding="\n"),
        close=("</function>\n</tool_call>", "</function>", "</tool_call>"),
    ),
    Format(
        name="glm",
        before=("<tool_call>",),
        after=("\n",),
        tags=Tags("<arg_key>{key}</arg_key>\n<arg_value>", "</arg_value>"),
        close=("</tool_call>",),
        stops=("<|observation|>",),
    ),
    Format(
        name="hy3",
        start="<tool_calls:opensource>\n",
        before=("<tool_call:opensource>",),
        after=("<tool_sep:opensource>\n",),
        tags=Tags("<arg_key:opensource>{key}</arg_key:opensource>\n<arg_value:opensource>", "</arg_value:opensource>"),
        close=("</tool_call:opensource>",),
        end="\n</tool_calls:opensource>",
        thinking=Thinking("<think:opensource>", "</think:opensource>"),
    ),
    Format(
        name="minimax",
        start="<minimax:tool_call>\n",
        before=('<invoke name="',),
        after=('">\n',),
        tags=Tags('<parameter name="{key}">', "</parameter>"),
        close=("</invoke>",),
        end="\n</minimax:tool_call>",
    ),
    Format(
        name="mistral",
        before=("[TOOL_CALLS]",),
        after=("[ARGS]", "[CALL_ID]{id}[ARGS]"),
        gap="",
        thinking=_MISTRAL_THINKING,
    ),
    Format(
        name="mistral_json", start="[TOOL_CALLS] [", envelope="arguments", gap=", ", end="]", thinking=_MISTRAL_THINKING
    ),
    replace(
        _DEEPSEEK,
        name="deepseek_v3",
        before=(f"{_deepseek('tool call begin')}function{_deepseek('tool sep')}",),
        after=("\n```json\n",),
        close=(f"\n```{_deepseek('tool call end')}",),
        gap="\n",
    ),
    _DEEPSEEK,
    _dsml("deepseek_v3_2", "function_calls"),
    _dsml("deepseek_v4", "tool_calls"),
    Format(
        name="gemma4",
        before=("<|tool_call>call:",),
        quote='<|"|>',
        close=("<tool_call|>",),
        gap="",
        thinking=Thinking("<|channel>thought", "<channel|>"),
        stops=("<|tool_response>",),
    ),
    Format(
        name="gpt_oss",
        before=("<|channel|>commentary to=functions.", "<|channel|>analysis to=functions.", " to=functions."),
        after=tuple(
            f"{channel}{kind}<|message|>"
            for channel in ("", "<|channel|>commentary")
            for kind in (" <|constrain|>json", " json", " code", "")
        ),
        parallel=False,
        thinking=Thinking("<|channel|>analysis<|message|>", "<|end|>", resume="<|start|>assistant"),
        frames=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
            "<|start|>assistant",
            "<|end|>",
        ),
        stops=("<|call|>", "<|return|>"),
    ),
    Format(
        name="llama3",
        before=("", "<|python_tag|>"),
        envelope="parameters",
        gap="; ",
        parallel=False,
        unmarked=True,
        stops=("<|eom_id|>",),
    ),
)
FORMATS = {row.name: row for row in _ROWS}
FORMAT_NAMES = tuple(FORMATS)
