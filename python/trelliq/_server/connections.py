"""HTTP connections that are closed when no request comes."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

from trelliq._server.settings import IDLE_SECONDS


class Connection(H11Protocol):
    """uvicorn's own limit begins only after a response, and any byte lifts it."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._patience = self.loop.call_later(IDLE_SECONDS, self._close_if_idle)

    def on_response_complete(self) -> None:
        self._patience.cancel()
        if not self.transport.is_closing():
            self._patience = self.loop.call_later(IDLE_SECONDS, self._close_if_idle)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._patience.cancel()
        super().connection_lost(exc)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
