"""Turns callers' values into plain ones that the bindings take, or raises ArgumentError naming the argument."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeGuard

from trelliq._errors import ArgumentError

INT_MAX = 2**31 - 1


class Array(Protocol):
    """A NumPy array or a tensor, recognized without importing its library."""

    def tolist(self) -> Any: ...


TokenIds: TypeAlias = Sequence[int] | Array


def plain(value: object) -> object:
    """Arrays and their scalars as Python lists and numbers; anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value


def is_list(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def invalid(name: str, expected: str, value: object) -> ArgumentError:
    try:
        shown = reprlib.repr(value)
    except ValueError:  # Python refuses to print integers of thousands of digits.
        shown = "an enormous number"
    return ArgumentError(f"{name} must be {expected}, not {shown}.")


def integer(name: str, value: object, low: int, high: int = INT_MAX) -> int:
    value = plain(value)
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise invalid(name, f"an integer from {low} to {high}", value)
    return int(value)


def number(name: str, value: object) -> float:
    """A number that a C++ float holds. The engine checks its range."""
    value = plain(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= 3e38:
        raise invalid(name, "a finite number", value)
    return float(value)


def flag(name: str, value: object) -> bool:
    value = plain(value)
    if not isinstance(value, bool):
        raise invalid(name, "True or False", value)
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise invalid(name, "a string", value)
    try:
        return value.encode().decode()  # This also sheds a subclass, whose methods a template could call.
    except UnicodeEncodeError as error:
        raise ArgumentError(
            f"{name} is not valid Unicode: character {error.start} is a lone surrogate. Check its encoding."
        ) from None


def texts(name: str, value: object) -> list[str]:
    items = [value] if isinstance(value, str) else plain(value)
    if not is_list(items):
        raise invalid(name, "a string or a list of strings", value)
    return [text(f"{name}[{index}]", item) for index, item in enumerate(items)]


def token_ids(name: str, value: object, vocab_size: int) -> list[int]:
    value = plain(value)
    if not is_list(value):
        raise invalid(name, "a list or a one-dimensional array of token ids", value)
    return [
        item
        if type(item) is int and 0 <= item < vocab_size
        else integer(f"The token id at {name}[{index}] (the vocabulary has {vocab_size})", item, 0, vocab_size - 1)
        for index, item in enumerate(value)
    ]


def json_data(name: str, value: object, depth: int = 0) -> Any:
    """A copy made only of JSON's types, so that a template can't reach the methods of a caller's objects."""
    if depth > 64:
        raise ArgumentError(f"{name[:60]}... is nested too deeply, or contains itself.")
    value = plain(value)
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, str):
        return text(name, value)
    if is_list(value):
        return [json_data(f"{name}[{index}]", item, depth + 1) for index, item in enumerate(value)]
    if isinstance(value, Mapping):
        return {
            text(f"A key of {name}", key): json_data(f"{name}[{key!r}]", item, depth + 1) for key, item in value.items()
        }
    raise invalid(name, "JSON data: strings, numbers, booleans, None, lists and dicts", value)
