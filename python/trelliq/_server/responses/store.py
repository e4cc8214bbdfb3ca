"""The responses that later requests may fetch, continue or refer to. They are kept as JSON, so their size is known."""

import secrets
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from trelliq._server.errors import Refusal
from trelliq._server.events import to_json
from trelliq._server.responses.items import Item, ItemReference

MAX_BYTES = 128 << 20

_BOOKKEEPING_BYTES = 512
_ITEM: TypeAdapter[Item] = TypeAdapter(Item)
_ITEMS = TypeAdapter(list[Item])


class _Entry(NamedTuple):
    response: str
    conversation: bytes
    """All that came before its output, so that it outlives the responses that it continues."""
    output: dict[str, str]

    @property
    def size(self) -> int:
        texts = len(self.response) + len(self.conversation) + sum(map(len, self.output.values()))
        return texts + _BOOKKEEPING_BYTES * (1 + len(self.output))


class Store:
    """Forgets what was used longest ago. Any thread may use it."""

    def __init__(self, limit: int = MAX_BYTES, *, mark: str = "") -> None:
        """Its ids end in `mark`, which tells a replica's store from the others."""
        self._mark = mark
        self._limit = limit
        self._size = 0
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._owners: dict[str, str] = {}
        self._lock = threading.RLock()

    def new_id(self, prefix: str) -> str:
        """It can't be guessed, as it is all that guards a stored response from the server's other clients."""
        return f"{prefix}_{secrets.token_hex(16)}{self._mark}"

    def add(self, response_id: str, response: str, before: list[Item], output: Sequence[Mapping[str, Any]]) -> None:
        conversation = _ITEMS.dump_json(before, exclude_none=True)
        entry = _Entry(response, conversation, {item["id"]: to_json(item) for item in output})
        if entry.size > self._limit // 2:  # It would push out everyone else's.
            return
        with self._lock:
            self._entries[response_id] = entry
            self._owners |= dict.fromkeys(entry.output, response_id)
            self._size += entry.size
            while self._size > self._limit:
                self.delete(next(iter(self._entries)))

    def get(self, response_id: str) -> str:
        return self._use(response_id).response

    def delete(self, response_id: str) -> None:
        with self._lock:
            entry = self._use(response_id)
            del self._entries[response_id]
            for item_id in entry.output:
                del self._owners[item_id]
            self._size -= entry.size

    def conversation(self, previous_id: str | None, items: Sequence[Item]) -> list[Item]:
        """The items of an earlier response, and then these, with each reference replaced."""
        found: list[Item] = []
        if previous_id is not None:
            entry = self._use(previous_id, 400, "previous_response_id", "previous_response_not_found")
            found = [*_ITEMS.validate_json(entry.conversation), *map(_ITEM.validate_json, entry.output.values())]
        room = self._limit
        for item in items:
            if not isinstance(item, ItemReference):
                found.append(item)
            elif (room := room - len(text := self._item(item.id))) >= 0:
                found.append(_ITEM.validate_json(text))
            else:
                raise Refusal(413, f"input refers to more than {self._limit:,} bytes of items. Send fewer.")
        return found

    def _item(self, item_id: str) -> str:
        with self._lock:
            if item_id not in self._owners:
                raise self._missing("item", item_id, 404, "input", None)
            return self._use(self._owners[item_id]).output[item_id]

    def _use(self, response_id: str, status: int = 404, param: str | None = None, code: str | None = None) -> _Entry:
        with self._lock:
            if response_id not in self._entries:
                raise self._missing("response", response_id, status, param, code)
            self._entries.move_to_end(response_id)
            return self._entries[response_id]

    def _missing(self, kind: str, name: str, status: int, param: str | None, code: str | None) -> Refusal:
        message = (
            f"The {kind} {name[:100]!r} isn't stored. The server keeps the latest {self._limit >> 20} MiB of responses "
            "until it or their replica stops, but none made with store: false. Send the whole conversation in input."
        )
        return Refusal(status, message, param=param, code=code)
