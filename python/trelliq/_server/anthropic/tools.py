"""The tools of a request, which its messages may load, add and remove."""

import json
from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from trelliq._server.bodies import Body
from trelliq._server.tools import check_built_in
from trelliq._turns import Tool

_SEARCH = "tool_search_tool"
_DISPENSABLE = ("web_search", "web_fetch", "advisor", _SEARCH)


class ToolDefinition(Body):
    type: str = Field("custom", examples=["custom"], description="Any other is one of Anthropic's built-in tools.")
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] = Field([])
    strict: bool = False
    defer_loading: bool = False

    @model_validator(mode="after")
    def _is_described(self) -> Self:
        if self.type == "custom" and (not self.name or self.input_schema is None):
            raise ValueError("A tool needs a name and an input_schema")
        return self

    def plain(self) -> Tool:
        examples = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples])) or None
        return Tool(name=self.name, description=description, parameters=self.input_schema, strict=self.strict)


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _is_named(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError('The type "tool" needs a name')
        return self


class Toolbox:
    def __init__(self, definitions: Iterable[ToolDefinition]) -> None:
        self._definitions = list(definitions)
        self._is_offered: dict[str, bool] = {}

    def define(self, definition: ToolDefinition) -> None:
        self._definitions.append(definition)

    def offer(self, name: str, is_offered: bool) -> None:
        self._is_offered[name] = is_offered

    def offered(self) -> list[Tool]:
        own = {tool.name: tool for tool in self._definitions if tool.type == "custom"}
        built_in = [tool.type for tool in self._definitions if tool.type != "custom"]
        check_built_in(built_in, _DISPENSABLE, has_others=bool(own))
        # A deferred tool waits for a search to find it. Anthropic's own search would never be run.
        defers = not any(kind.startswith(_SEARCH) for kind in built_in)
        return [
            tool.plain()
            for name, tool in own.items()
            if self._is_offered.get(name, not (defers and tool.defer_loading))
        ]
