"""Chat templates: finding a model's, and running it in a sandbox with the names that templates expect."""

import json
import os
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox, utils

from trelliq import _files
from trelliq._errors import ArgumentError, CheckpointError


class ChatTemplate:
    """A model's template, compiled. If it is absent or broken only `render` fails, as plain text doesn't need it."""

    def __init__(self, folder: Path, tokenizer_config: Mapping[str, Any]) -> None:
        self._templates: dict[str, jinja2.Template] = {}
        self.sources: dict[str, str] = {}
        self._problem = (
            f"{folder} has no chat template, so it may be a base model. Use an instruct model, add a "
            "chat_template.jinja to the folder, or continue plain text with LLM.generate."
        )
        try:
            path, sources = _find(folder, tokenizer_config)
            self._templates = {name: _compile(path, sources[name]) for name in sources.keys() & {"default", "tool_use"}}
            self.sources = {name: sources[name] for name in self._templates}
        except CheckpointError as error:
            self._problem = str(error)

    def render(self, variables: Mapping[str, Any]) -> str:
        name = "tool_use" if variables["tools"] is not None and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise CheckpointError(self._problem)
        try:
            return self._templates[name].render(variables)
        except _RefusalError as error:
            raise ArgumentError(f"The model's chat template refuses these messages: {error}") from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ArgumentError(
                f"The model's chat template failed on these messages ({type(error).__name__}: {error}). "
                "Check that they have the fields it expects."
            ) from error


def _find(folder: Path, tokenizer_config: Mapping[str, Any]) -> tuple[Path, dict[str, str]]:
    """The file that holds the templates, and their sources by name."""
    path = folder / "chat_template.jinja"
    if os.path.isfile(path):
        return path, {"default": _files.read_text(path)}

    path = folder / "chat_template.json"
    entry = _files.read_object(path).get("chat_template")
    if not entry:
        path, entry = folder / "tokenizer_config.json", tokenizer_config.get("chat_template")
    if not entry:
        return path, {}
    if isinstance(entry, str):
        return path, {"default": entry}
    if isinstance(entry, list) and all(isinstance(item, dict) for item in entry):
        entry = {str(item.get("name")): item.get("template") for item in entry}
    if not isinstance(entry, dict) or not all(isinstance(source, str) for source in entry.values()):
        raise _files.damaged(path, "chat_template is neither a string nor a list of named templates")
    return path, entry


def _compile(path: Path, source: str) -> jinja2.Template:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
        # As classes, these two would lend a template their unbound methods.
        dict=lambda *args, **fields: dict(*args, **fields),  # noqa: PLW0108
        namespace=lambda *args, **fields: _Namespace(*args, **fields),  # noqa: PLW0108
    )
    try:
        return environment.from_string(source)
    except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
        raise CheckpointError(
            f"The chat template in {path} doesn't compile: {error}. Correct it, or download the file again."
        ) from None


class _RefusalError(Exception):
    """What a template raises to turn down a conversation."""


def _refuse(reason: object) -> NoReturn:
    raise _RefusalError(reason)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML and sorts keys, which is not the JSON that models are trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class _Namespace(utils.Namespace):
    """Jinja's answers any attribute from its fields, so a template could pose as a Python protocol like __html__."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__") and name != "__class__":
            raise AttributeError(name)
        return super().__getattribute__(name)


class _GenerationTag(ext.Extension):
    """{% generation %} marks the assistant's words for training. Here it only has to yield its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)
