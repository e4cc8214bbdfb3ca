"""A Responses request, and the turn that it asks for."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from trelliq._info import ModelInfo
from trelliq._options import Options
from trelliq._server.bodies import Body
from trelliq._server.errors import Refusal
from trelliq._server.openai.requests import ResponseFormat
from trelliq._server.openai.sampling import SamplingFields, aliased
from trelliq._server.responses.items import Effort, Item, MessageItem, ToolsItem, UpdateItem, transcribe
from trelliq._server.responses.tools import Definition, Toolbox, plain_name
from trelliq._server.served import Served
from trelliq._server.transcript import Transcript
from trelliq._server.warming import ONLY_CACHING
from trelliq._turns import Turn

_REFUSED = {
    "conversation": "Use previous_response_id, or send the items in input.",
    "prompt": "Send its text in instructions.",
    "background": "Wait for the response, or stream it.",
    "moderation": "Leave it out.",
}
_ECHOED = {
    "instructions",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "store",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_logprobs",
    "top_p",
    "truncation",
}


class ChosenTool(Body):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class ChosenTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChosenTool]


class ReasoningConfig(Effort):
    summary: str | None = Field(default=None, description="With any, the whole reasoning is given as its summary.")


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    wanted: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None

    def wanted_schema(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and self.wanted is None:
            raise Refusal(400, "text.format of the type json_schema needs a schema.", param="text.format.schema")
        given = {"schema": self.wanted, "strict": self.strict}
        return ResponseFormat(type=self.type, json_schema=given).wanted_schema()


class TextConfig(Body):
    format: TextFormat = TextFormat()


class CacheOptions(Body):
    prewarm: bool = Field(default=False, description="Only caches the prompt.")


class ResponseInput(Body):
    model: str | None = Field(None, description="The loaded model answers, whatever this names.")
    input: str | list[Item] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[Definition] = Field([])
    tool_choice: (
        Literal["auto", "none", "required"] | Annotated[ChosenTool | ChosenTools, Field(discriminator="type")]
    ) = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = ReasoningConfig()
    template_vars: dict[str, Any] = aliased("template_vars", "chat_template_kwargs", default={})

    conversation: Any = Field(None, description="Refused.")
    prompt: Any = Field(None, description="Refused.")
    background: bool = Field(False, description="Refused.")
    moderation: Any = Field(None, description="Refused.")

    def items(self) -> list[Item]:
        for name, advice in _REFUSED.items():
            if getattr(self, name):
                raise Refusal(400, f"{name} isn't served. {advice}", param=name, code="unsupported_parameter")
        return [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def toolbox(self, items: Sequence[Item]) -> Toolbox:
        return Toolbox([*self.tools, *(tool for item in items if isinstance(item, ToolsItem) for tool in item.tools)])

    def turn(self, served: Served, items: Sequence[Item], toolbox: Toolbox) -> Turn:
        """`items` are the whole conversation, with no references."""
        transcript = Transcript(sees_images=served.llm.max_image_tokens > 0)
        if self.instructions:
            transcript.say("system", [self.instructions])
        transcribe(items, transcript)
        if not (messages := transcript.messages()):
            raise Refusal(400, "input has no message. Send a text, or a list of items.", param="input")
        efforts = [self.reasoning.effort, *(item.reasoning.effort for item in items if isinstance(item, UpdateItem))]
        effort = next(filter(None, reversed(efforts)), None)
        mode, chosen = self._choice()
        return Turn(
            messages=messages,
            tools=toolbox.tools(),
            tool_choice=mode,
            allowed_tools=None if chosen is None else [plain_name(tool.name, tool.namespace) for tool in chosen],
            parallel_calls=self.parallel_tool_calls and not isinstance(self.tool_choice, ChosenTool),
            reasoning_effort=effort,
            template_vars=self.template_vars,
        )

    def _choice(self) -> tuple[Literal["auto", "none", "required"], list[ChosenTool] | None]:
        match self.tool_choice:
            case ChosenTool() as tool:
                return "required", [tool]
            case ChosenTools(mode=mode, tools=tools):
                return mode, tools
            case plain:
                return plain, None


class ResponseRequest(SamplingFields, ResponseInput):
    max_tokens: int | None = aliased("max_output_tokens", "max_tokens")
    text: TextConfig = TextConfig()
    include: list[str] = Field([], examples=[["reasoning.encrypted_content", "message.output_text.logprobs"]])
    top_logprobs: int = Field(0, ge=0)
    stream: bool = False
    store: bool = True
    prompt_cache_options: CacheOptions = CacheOptions()
    metadata: dict[str, Any] = Field({})
    truncation: Literal["auto", "disabled"] = Field("disabled", description="Input that doesn't fit is refused anyway.")

    def options(self, info: ModelInfo) -> Options:
        options = super().options(info)
        if self.prompt_cache_options.prewarm:
            options |= ONLY_CACHING
        if (schema := self.text.format.wanted_schema()) is not None:
            options["json_schema"] = schema
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            options["logprobs"] = True
            options["top_logprobs"] = self.top_logprobs
        return options

    def echo(self) -> dict[str, Any]:
        """The fields that a response repeats."""
        given = self.model_dump(mode="json", include=_ECHOED, by_alias=True, exclude_none=True)
        return dict.fromkeys(sorted(_ECHOED)) | given | {"max_output_tokens": self.max_tokens}
