"""Arrays in the caller's library: torch tensors once torch has been imported, and NumPy arrays until then."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trelliq import _checks

Array: TypeAlias = Any
"""A torch tensor or a NumPy array."""


def _torch() -> Any:
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "from_numpy") else None  # Another thread may be part of the way through its import.


def array(values: ArrayLike, dtype: str) -> Array:
    """On the host. It shares the memory of a writable NumPy array of that type."""
    plain = np.require(values, dtype, "W")
    torch = _torch()
    return plain if torch is None else torch.from_numpy(plain)


def ids_array(ids: list[int]) -> Array:
    """int64 [1, n]."""
    return array([ids], "int64")


def dtype(name: str) -> Any:
    """The library's type of that name, such as "float16"."""
    return getattr(_torch() or np, name)


def to_numpy(values: Any) -> NDArray[Any]:
    """From a tensor on any device, an array or a list."""
    if not hasattr(values, "detach"):
        return np.asarray(values)
    tensor = values.detach().cpu()
    return np.asarray((tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy())


def id_rows(name: str, ids: object) -> tuple[list[list[int]], bool]:
    """The rows of an array or list of ids, and whether it had two dimensions."""
    plain = _checks.plain(ids)
    if type(plain) is int:
        plain = [plain]
    if not _checks.is_list(plain):
        raise _checks.invalid(name, "an array or a list of token ids", ids)
    nested = len(plain) > 0 and _checks.is_list(_checks.plain(plain[0]))
    return [_checks.token_ids(name, row, 2**63) for row in (plain if nested else [plain])], nested


def id_list(name: str, ids: object) -> list[int]:
    """One sequence, given with the shape [n] or [1, n], or as a list that holds one such."""
    if _checks.is_list(ids) and len(ids) == 1 and getattr(ids[0], "ndim", 0) == 2:
        ids = ids[0]
    rows, _ = id_rows(name, ids)
    if len(rows) != 1:
        raise _checks.invalid(name, "one sequence of token ids, of shape [1, n]", ids)
    return rows[0]
