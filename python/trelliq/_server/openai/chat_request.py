"""A chat completion request, and the turn that it asks for."""

from typing import Annotated, Any, Literal

from pydantic import Field

from trelliq._info import ModelInfo
from trelliq._options import Options
from trelliq._server.bodies import Body
from trelliq._server.errors import Refusal
from trelliq._server.openai.requests import GenerationRequest
from trelliq._server.openai.sampling import aliased
from trelliq._turns import Tool, Turn


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    role: str = Field(examples=["user"])
    content: str | list[dict[str, Any]] = ""
    refusal: str = ""
    reasoning_content: str | None = aliased("reasoning_content", "reasoning")
    name: str | None = None
    tool_calls: list[ToolCall] = Field([])
    tool_call_id: str | None = None

    def plain(self) -> dict[str, Any]:
        fields = self.model_dump(exclude={"content", "refusal"}, exclude_none=True)
        # Some templates take an empty list for a call.
        if not self.tool_calls:
            del fields["tool_calls"]
        content = self.content or self.refusal
        return fields | {"content": content if isinstance(content, str) else [_plain_part(part) for part in content]}


def _plain_part(part: dict[str, Any]) -> dict[str, Any]:
    return {"type": "text", "text": part.get("refusal")} if part.get("type") == "refusal" else part


class FunctionName(Body):
    name: str = Field(min_length=1)


class Function(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class FunctionTool(Body):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ReasoningFields(Body):
    enabled: bool | None = None
    effort: str | None = None
    max_tokens: int | None = None


class ChatRequest(GenerationRequest):
    messages: list[Message] = Field(min_length=1)
    tools: list[FunctionTool] = Field([])
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool | Annotated[int, Field(ge=0)] = Field(False, description="A number also stands for top_logprobs.")
    top_logprobs: int = Field(0, ge=0)

    template_vars: dict[str, Any] = aliased("template_vars", "chat_template_kwargs", default={})
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    reasoning: ReasoningFields = ReasoningFields()
    reasoning_budget_tokens: int | None = aliased(
        "reasoning_budget_tokens", "reasoning_budget", "thinking_budget", "thinking_token_budget"
    )
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    response_prefix: str = ""

    functions: list[Any] = Field([], description="Refused: use tools.")
    modalities: list[Literal["text"]] = Field(["text"])

    def options(self, info: ModelInfo) -> Options:
        options = super().options(info)
        if self.logprobs or self.top_logprobs:
            options["logprobs"] = True
            options["top_logprobs"] = self.top_logprobs or (0 if self.logprobs is True else self.logprobs)
        return options

    def turn(self) -> Turn:
        if self.functions:
            raise Refusal(400, "functions and function_call aren't served. Use tools instead.", param="functions")
        mode, allowed = self._choice()
        budget = self.reasoning.max_tokens if self.reasoning_budget_tokens is None else self.reasoning_budget_tokens
        return Turn(
            messages=[message.plain() for message in self.messages],
            tools=[Tool(**dict(tool.function)) for tool in self.tools],
            tool_choice=mode,
            allowed_tools=allowed,
            # A function that is named is called once.
            parallel_calls=self.parallel_tool_calls and not isinstance(self.tool_choice, NamedTool),
            thinking=self.reasoning.enabled if self.enable_thinking is None else self.enable_thinking,
            reasoning_effort=self.reasoning_effort or self.reasoning.effort,
            reasoning_budget=None if budget is None or budget < 0 else budget,
            template_vars=self.template_vars,
            add_generation_prompt=self.add_generation_prompt and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            response_prefix=self.response_prefix,
        )

    def _choice(self) -> tuple[Literal["auto", "none", "required"], list[str] | None]:
        choice = self.tool_choice
        if isinstance(choice, NamedTool):
            return "required", [choice.function.name]
        if isinstance(choice, AllowedToolsChoice):
            return choice.allowed_tools.mode, [tool.function.name for tool in choice.allowed_tools.tools]
        return choice, None
