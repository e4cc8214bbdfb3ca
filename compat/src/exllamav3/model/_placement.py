"""From ExLlamaV3's ways to spread a model over devices to the one device that Trelliq uses."""

from dataclasses import dataclass

from exllamav3 import _arguments
from trelliq import ArgumentError, _checks

_ONE_DEVICE = "a model runs on one device"
_USUAL_RESERVE = 0.5  # GiB. ExLlamaV3's default, for its own allocations; all of Trelliq's are planned.


@dataclass(frozen=True)
class Placement:
    device: str
    budget: float | None = None
    """The GiB that the weights and caches may take."""


def placement(device: object, reserve_per_device: object, use_per_device: object, tensor_p: object) -> Placement:
    reserves = _gibibytes("reserve_per_device", reserve_per_device)
    budgets = _gibibytes("use_per_device", use_per_device)
    given = {"device": device is not None, "reserve_per_device": reserves, "use_per_device": budgets}
    if len(names := [name for name, value in given.items() if value]) > 1:
        raise ArgumentError(f"{names[0]} and {names[1]} exclude each other. Give one of them.")
    if tensor_p:
        _arguments.warn_unused("tensor_p", _ONE_DEVICE)
    if device is not None:
        return Placement(f"cuda:{device}" if type(device) is int else str(device))

    if budgets:
        if max(budgets) <= 0:
            raise _checks.invalid("use_per_device", "above 0 for some device", use_per_device)
        index = budgets.index(max(budgets))
        if sum(budget > 0 for budget in budgets) == 1:
            return Placement(_gpu(index), budgets[index])
        _arguments.warn_unused("The split in use_per_device", f"{_ONE_DEVICE}, here number {index}")
        return Placement(_gpu(index))

    # A negative reserve excludes its device.
    index, reserve = next(item for item in enumerate([*reserves, 0]) if item[1] >= 0)
    if reserve > _USUAL_RESERVE:
        _arguments.warn_unused("reserve_per_device", "a model takes what its weights and caches need, and no more")
    return Placement(_gpu(index))


def _gpu(index: int) -> str:
    return f"cuda:{index}" if index else "auto"


def _gibibytes(name: str, value: object) -> list[float]:
    if value is None:
        return []
    value = _checks.plain(value)
    return [_checks.number(name, item) for item in (value if _checks.is_list(value) else [value])]
