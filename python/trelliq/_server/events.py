"""JSON responses, and streams of server-sent events."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from trelliq._server.errors import Refusal
from trelliq._server.service import service_of

_PING_SECONDS = 10

to_json = json.JSONEncoder(ensure_ascii=True, allow_nan=False, separators=(",", ":")).encode
"""ASCII, as some clients also split a stream's lines at characters such as U+2028."""


def json_response(data: object) -> Response:
    return Response(to_json(data), media_type="application/json")


def described(shape: type) -> dict[int | str, dict[str, Any]]:
    """The `responses` of a route that may stream."""
    return {200: {"model": shape, "content": {"text/event-stream": {}}, "description": "Whole, or as events."}}


def event(data: str | dict[str, Any], name: str | None = None) -> bytes:
    """A string is sent as it is, and must be one line."""
    line = f"data: {data if isinstance(data, str) else to_json(data)}\n\n"
    return (line if name is None else f"event: {name}\n{line}").encode()


class EventStream(Response):
    """The status is sent by the time that `events` can fail, so `failure` gives the last events in its place."""

    media_type = "text/event-stream"

    def __init__(
        self,
        events: AsyncGenerator[bytes, None],
        failure: Callable[[Refusal], bytes],
        ping: Callable[[], bytes] = lambda: b": ping\n\n",
    ) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._events = events
        self._failure = failure
        self._ping = ping
        self._is_silent = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        pinging = asyncio.create_task(self._keep_alive(send))
        last = b""
        try:
            async with contextlib.aclosing(self._events):
                async for data in self._events:
                    if data:
                        self._is_silent = False
                        await send({"type": "http.response.body", "body": data, "more_body": True})
        except Exception as error:
            last = self._failure(service_of(scope).record.fail(error))
        finally:
            pinging.cancel()
        await send({"type": "http.response.body", "body": last})

    async def _keep_alive(self, send: Send) -> None:
        """Proxies and clients give up on a stream that is silent through a long prompt or queue."""
        while True:
            await asyncio.sleep(_PING_SECONDS)
            if self._is_silent:
                await send({"type": "http.response.body", "body": self._ping(), "more_body": True})
            self._is_silent = True
