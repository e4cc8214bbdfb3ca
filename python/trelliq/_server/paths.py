"""Forgives the usual slips in a client's base URL: a slash at its end, and /v1 left out or doubled."""

import itertools
from collections.abc import Iterable


class Paths:
    def __init__(self, routes: Iterable[str]) -> None:
        steps = [route.split("/")[1:] for route in routes]
        self._prefixes = {own[1]: "/v1/" for own in steps if own[0] == "v1"}
        self._prefixes |= {own[0]: "/" for own in steps if own[0] != "v1"}

    def meant_by(self, path: str) -> str:
        given = [step for step in path.split("/") if step]
        if not given:
            return "/docs"  # For whoever opens the address in the log.
        steps = list(itertools.dropwhile("v1".__eq__, given))
        if steps and (prefix := self._prefixes.get(steps[0])):
            return prefix + "/".join(steps)
        return "/" + "/".join(given)
