"""The tools of a request. A model knows only functions with plain names, so the other kinds are put as those."""

import dataclasses
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from pydantic import ConfigDict, Discriminator, Field, Tag

from trelliq._server.bodies import Body
from trelliq._server.errors import Refusal
from trelliq._server.tools import arguments_in, check_built_in
from trelliq._turns import Tool

_DISPENSABLE = ("web_search", "image_generation", "tool_search")
_INPUT = "input"


class FunctionDefinition(Body):
    type: Literal["function"]
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, description="By default, the schema is enforced if it can be.")

    def plain(self) -> Tool:
        return Tool(
            name=self.name,
            description=self.description,
            parameters=self.parameters,
            strict=bool(self.strict),
            strict_if_possible=self.strict is None,
        )


class InputFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomDefinition(Body):
    """It takes free text. The model is shown its grammar, and not held to it."""

    type: Literal["custom"]
    name: str = Field(min_length=1)
    description: str | None = None
    format: InputFormat | None = None

    def plain(self) -> Tool:
        about = "The tool's whole input, as plain text."
        if self.format is not None and self.format.definition:
            kind = "regular expression" if self.format.syntax == "regex" else "Lark grammar"
            about += f" It must match this {kind}:\n{self.format.definition}"
        properties = {_INPUT: {"type": "string", "description": about}}
        parameters = {"type": "object", "properties": properties, "required": [_INPUT]}
        return Tool(name=self.name, description=self.description, parameters=parameters)


class Namespace(Body):
    type: Literal["namespace"]
    name: str = Field(min_length=1)
    description: str = ""
    tools: list[Annotated[FunctionDefinition | CustomDefinition, Field(discriminator="type")]]


class BuiltInTool(Body):
    model_config = ConfigDict(extra="allow")

    type: str = Field(examples=["web_search"])


def _kind(tool: object) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return str(kind).title() if kind in ("function", "custom", "namespace") else "BuiltIn"


Definition: TypeAlias = Annotated[
    Annotated[FunctionDefinition, Tag("Function")]
    | Annotated[CustomDefinition, Tag("Custom")]
    | Annotated[Namespace, Tag("Namespace")]
    | Annotated[BuiltInTool, Tag("BuiltIn")],
    Discriminator(_kind),
]


class Callee(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def plain_name(name: str, namespace: str | None) -> str:
    return name if namespace in (None, "", "functions") else f"{namespace.rstrip('_')}__{name}"


def custom_arguments(text: str) -> dict[str, Any]:
    return {_INPUT: text}


def custom_input(arguments: str) -> str:
    """A model may give the only argument another name."""
    given = arguments_in(arguments)
    return next((value for value in (given.get(_INPUT), *given.values()) if isinstance(value, str)), "")


class Toolbox:
    def __init__(self, definitions: Iterable[Definition]) -> None:
        self._tools: dict[str, Tool] = {}
        self._callees: dict[str, Callee] = {}
        built_in = []
        for definition in definitions:
            if isinstance(definition, BuiltInTool):
                built_in.append(definition.type)
            elif isinstance(definition, Namespace):
                for index, member in enumerate(definition.tools):
                    self._add(member, definition.name, "" if index else definition.description)
            else:
                self._add(definition, None, "")
        check_built_in(built_in, _DISPENSABLE, has_others=bool(self._tools))

    def tools(self) -> list[Tool]:
        return list(self._tools.values())

    def callee(self, name: str) -> Callee:
        return self._callees.get(name, Callee(name))

    def _add(self, definition: FunctionDefinition | CustomDefinition, namespace: str | None, preface: str) -> None:
        name = plain_name(definition.name, namespace)
        if name in self._callees and self._callees[name].name != definition.name:
            raise Refusal(400, f"Two tools would be called {name[:100]!r}. Rename one.", param="tools")
        self._callees[name] = Callee(definition.name, namespace, isinstance(definition, CustomDefinition))
        description = "\n\n".join(filter(None, [preface, definition.description])) or None
        self._tools[name] = dataclasses.replace(definition.plain(), name=name, description=description)
