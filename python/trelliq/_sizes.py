"""Sizes for people to read."""


def size(count: int) -> str:
    unit, scale = ("GiB", 2**30) if count >= 2**30 else ("MiB", 2**20) if count >= 2**20 else ("KiB", 2**10)
    return f"{count / scale:,.1f} {unit}"
