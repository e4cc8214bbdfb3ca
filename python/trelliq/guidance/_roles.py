"""Chat roles in the model's own template.

guidance wants the text before and after each message. A template only renders whole conversations, so it is given one
with a mark for each message's content, and what stands between the marks is read off.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from guidance._ast import RoleEnd, RoleStart
from guidance.models._engine import Engine, EngineInterpreter
from guidance.trace import OutputAttr

from trelliq._errors import ArgumentError
from trelliq._tokenizer import Tokenizer, _plain_variables


class Roles:
    def __init__(self, tokenizer: Tokenizer, template_vars: Mapping[str, Any] | None) -> None:
        self._template = tokenizer._template
        self._variables = {
            "documents": None,
            **tokenizer._named_tokens,
            **_plain_variables(template_vars),
            "tools": None,
            "add_generation_prompt": False,
        }

    def __deepcopy__(self, memo: object) -> Self:
        return self  # guidance copies its interpreter at every step.

    def before_last(self, roles: Sequence[str]) -> str:
        """The text from the content of the last message but one, or from the start, to that of the last."""
        roles = _without_early_system(roles)
        last = len(roles) - 1
        # Some templates write a system message only as a part of the user's.
        text = self._render([*roles, "user"] if roles[-1] == "system" else roles)
        before, found, _ = text.partition(_mark(last))
        if not found or (last and _mark(last - 1) not in before):
            raise ArgumentError(
                f"The model's chat template has no place for a {roles[-1]} message here. "
                "Use other roles, or give a chat_template."
            )
        return before.rpartition(_mark(last - 1))[2]

    def after_last(self, roles: Sequence[str]) -> str:
        """The text that follows the last message, if the conversation can end with it."""
        roles = _without_early_system(roles)
        try:
            return self._render(roles).partition(_mark(len(roles) - 1))[2]
        except ArgumentError:
            return ""

    def _render(self, roles: Sequence[str]) -> str:
        messages = [{"role": role, "content": _mark(index)} for index, role in enumerate(roles)]
        return self._template.render(self._variables | {"messages": messages})


def _mark(index: int) -> str:
    return f"\ue000{index}\ue001"


def _without_early_system(roles: Sequence[str]) -> Sequence[str]:
    """Mistral's templates move the system message to the latest turn, but ours is written already."""
    return roles[1:] if len(roles) > 2 and roles[0] == "system" else roles


class TemplateInterpreter(EngineInterpreter):
    """Knows the roles so far, since what opens a message can depend on them, as a default system prompt does."""

    def __init__(self, engine: Engine, roles: Roles) -> None:
        super().__init__(engine)
        self._roles = roles
        self._history: list[str] = []
        self._opening = ""
        self._closing = ""

    def role_start(self, node: RoleStart, **kwargs: Any) -> Iterator[OutputAttr]:
        between = self._roles.before_last([*self._history, node.role])
        if between.startswith(self._closing):
            between = between.removeprefix(self._closing)
        else:  # The previous message ends otherwise when this one follows it.
            self.state.prompt = self.state.prompt.removesuffix(self._closing)
        self._history.append(node.role)
        self._opening = between
        self.state.active_role = node.role
        if between:
            yield from super().role_start(node, **kwargs)

    def role_end(self, node: RoleEnd, **kwargs: Any) -> Iterator[OutputAttr]:
        self._closing = self._roles.after_last(self._history)
        self.state.active_role = None
        if self._closing:
            yield from super().role_end(node, **kwargs)

    def get_role_start(self, role: str) -> str:
        return self._opening

    def get_role_end(self, role: str) -> str:
        return self._closing
