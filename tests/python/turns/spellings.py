"""The same calls in each format, written out independently of the table of formats."""

from typing import NamedTuple

TOOLS = {
    "forecast": {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
        "required": ["city", "days"],
    },
    "clock": {"type": "object", "properties": {}},
}
FORECAST = ("forecast", {"city": "Oslo", "days": 3})
CLOCK = ("clock", {})


class Spelling(NamedTuple):
    forecast: str
    clock: str
    start: str = ""
    gap: str = "\n"
    end: str = ""
    markers: str = ""
    """The model's own tokens, between spaces."""

    def of(self, *calls):
        return self.start + self.gap.join(calls) + self.end

    @property
    def one(self):
        return self.of(self.forecast)

    @property
    def both(self):
        return self.of(self.forecast, self.clock)


def _wide(text):
    """DeepSeek's markers have full-width bars."""
    return text.replace("|", "\uff5c")


def _dsml(block):
    texts = (
        '<|DSML|invoke name="forecast">\n<|DSML|parameter name="city" string="true">Oslo</|DSML|parameter>\n'
        '<|DSML|parameter name="days" string="false">3</|DSML|parameter>\n</|DSML|invoke>',
        '<|DSML|invoke name="clock">\n</|DSML|invoke>',
        f"<|DSML|{block}>\n",
        "\n",
        f"\n</|DSML|{block}>",
        "|DSML|",
    )
    return Spelling(*map(_wide, texts))


def _deepseek(forecast, clock, gap):
    begin, end = "<|tool▁calls▁begin|>", "<|tool▁calls▁end|>"
    calls = (f"<|tool▁call▁begin|>{call}<|tool▁call▁end|>" for call in (forecast, clock))
    markers = f"{begin} {end} <|tool▁call▁begin|> <|tool▁call▁end|> <|tool▁sep|>"
    return Spelling(*map(_wide, (*calls, begin, gap, end, markers)))


_JSON = '{"city": "Oslo", "days": 3}'
SPELLINGS = {
    "hermes": Spelling(
        f'<tool_call>\n{{"name": "forecast", "arguments": {_JSON}}}\n</tool_call>',
        '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
        markers="<tool_call> </tool_call>",
    ),
    "qwen_xml": Spelling(
        "<tool_call>\n<function=forecast>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
        "</function>\n</tool_call>",
        "<tool_call>\n<function=clock>\n</function>\n</tool_call>",
        markers="<tool_call> </tool_call>",
    ),
    "glm": Spelling(
        "<tool_call>forecast\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n</tool_call>",
        "<tool_call>clock\n</tool_call>",
        markers="<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> <|observation|>",
    ),
    "hy3": Spelling(
        "<tool_call:opensource>forecast<tool_sep:opensource>\n"
        "<arg_key:opensource>city</arg_key:opensource>\n<arg_value:opensource>Oslo</arg_value:opensource>\n"
        "<arg_key:opensource>days</arg_key:opensource>\n<arg_value:opensource>3</arg_value:opensource>\n"
        "</tool_call:opensource>",
        "<tool_call:opensource>clock<tool_sep:opensource>\n</tool_call:opensource>",
        start="<tool_calls:opensource>\n",
        end="\n</tool_calls:opensource>",
        markers="<tool_calls:opensource> </tool_calls:opensource> <tool_sep:opensource> </arg_value:opensource>",
    ),
    "minimax": Spelling(
        '<invoke name="forecast">\n<parameter name="city">Oslo</parameter>\n<parameter name="days">3</parameter>\n'
        "</invoke>",
        '<invoke name="clock">\n</invoke>',
        start="<minimax:tool_call>\n",
        end="\n</minimax:tool_call>",
        markers="<minimax:tool_call> </minimax:tool_call>",
    ),
    "mistral": Spelling(
        f"[TOOL_CALLS]forecast[ARGS]{_JSON}",
        "[TOOL_CALLS]clock[ARGS]{}",
        gap="",
        markers="[TOOL_CALLS] [ARGS] [CALL_ID]",
    ),
    "mistral_json": Spelling(
        f'{{"name": "forecast", "arguments": {_JSON}}}',
        '{"name": "clock", "arguments": {}}',
        start="[TOOL_CALLS][",
        gap=", ",
        end="]",
        markers="[TOOL_CALLS]",
    ),
    "deepseek_v3": _deepseek(
        f"function<|tool▁sep|>forecast\n```json\n{_JSON}\n```", "function<|tool▁sep|>clock\n```json\n{}\n```", "\n"
    ),
    "deepseek_v3_1": _deepseek(f"forecast<|tool▁sep|>{_JSON}", "clock<|tool▁sep|>{}", ""),
    "deepseek_v3_2": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "gemma4": Spelling(
        '<|tool_call>call:forecast{city:<|"|>Oslo<|"|>,days:3}<tool_call|>',
        "<|tool_call>call:clock{}<tool_call|>",
        gap="",
        markers='<|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|tool_response>',
    ),
    "gpt_oss": Spelling(
        f"<|channel|>commentary to=functions.forecast <|constrain|>json<|message|>{_JSON}",
        "<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{}",
        gap="<|end|><|start|>assistant",
        markers="<|channel|> <|constrain|> <|message|> <|start|> <|end|> <|call|> <|return|>",
    ),
    "llama3": Spelling(
        f'{{"name": "forecast", "parameters": {_JSON}}}',
        '{"name": "clock", "parameters": {}}',
        gap="; ",
        markers="<|python_tag|> <|eom_id|>",
    ),
}

# What comes before and after reasoning, and then before an answer.
_REASONING = {
    "hy3": ("<think:opensource>", "</think:opensource>", ""),
    "mistral": ("[THINK]", "[/THINK]", ""),
    "mistral_json": ("[THINK]", "[/THINK]", ""),
    "gemma4": ("<|channel>thought\n", "\n<channel|>", ""),
    "gpt_oss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"),
}


def _reasoning(name):
    return _REASONING.get(name, ("<think>\n", "\n</think>\n\n", ""))


def thought(name, text):
    return text.join(_reasoning(name)[:2])


def answer(name, text):
    return _reasoning(name)[2] + text
