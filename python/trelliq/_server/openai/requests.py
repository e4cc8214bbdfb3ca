"""What chat and text completion requests have in common."""

from typing import Any, Literal

from pydantic import Field

from trelliq._grammar import LENIENT
from trelliq._info import ModelInfo
from trelliq._options import Options
from trelliq._server.bodies import Body
from trelliq._server.errors import Refusal
from trelliq._server.openai.sampling import SamplingFields

_ANY_OBJECT = {"type": "object"}


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json", "json_schema"] = "text"
    json_schema: dict[str, Any] | None = None
    bare_schema: dict[str, Any] | None = Field(default=None, alias="schema", description="As llama.cpp has it.")

    def wanted_schema(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        match self.json_schema or {"schema": self.bare_schema or None}:
            case {"schema": dict(schema), "strict": True}:
                return schema
            case {"schema": dict(schema)}:
                # Without `strict`, OpenAI takes any schema. So keywords that no grammar can enforce aren't refused.
                return LENIENT | schema
            case {"schema": None} if self.type != "json_schema":
                return _ANY_OBJECT
            case dict(given) if self.json_schema and given.get("schema") is None:
                # TabbyAPI's clients may put the schema itself here.
                return _ANY_OBJECT if "name" in given and "type" not in given else given
        raise Refusal(
            400,
            'response_format needs "json_schema": {"name": ..., "schema": {...}}, whose schema is an object.',
            param="response_format",
        )


class StreamOptions(Body):
    include_usage: bool = False


class GenerationRequest(SamplingFields):
    model: str | None = Field(None, description="The loaded model answers, whatever this names.")
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()

    def options(self, info: ModelInfo) -> Options:
        options = super().options(info)
        if (schema := self.response_format.wanted_schema()) is not None:
            # A schema of its own is the more exact wish beside json_object.
            own = self.json_schema
            if own and schema not in (_ANY_OBJECT, own, isinstance(own, dict) and LENIENT | own):
                raise Refusal(400, "response_format and json_schema give two schemas. Give one.", param="json_schema")
            options.setdefault("json_schema", schema)
        return options
