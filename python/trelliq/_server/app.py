"""Puts the routes together, behind the gate."""

from typing import Any

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

import trelliq
from trelliq._server import status
from trelliq._server.anthropic import messages
from trelliq._server.errors import Refusal
from trelliq._server.gate import Gate
from trelliq._server.openai import chat, completions
from trelliq._server.paths import Paths
from trelliq._server.responses import routes as responses
from trelliq._server.responses.store import Store
from trelliq._server.settings import Settings
from trelliq._server.slot import Slot
from trelliq._server.tabby import admin, models, tokens

_ROUTES = (chat, completions, responses, messages, models, tokens, admin, status)
_OPEN_PATHS = ("/health", "/docs", "/openapi.json")


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Keys and errors are the gate's work, which FastAPI doesn't see."""
        schema = super().openapi()
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"key": []}, {}]
        for name in ("HTTPValidationError", "ValidationError"):
            schema["components"]["schemas"].pop(name, None)
        refused = {"description": "`error.message` says why, and what to do.", "content": {"application/json": {}}}
        for operations in schema["paths"].values():
            for operation in operations.values():
                operation["responses"].pop("422", None)
                operation["responses"]["default"] = refused
        return schema

    def build_middleware_stack(self) -> ASGIApp:
        """Without the outermost layer, which would answer exceptions before the gate can."""
        inner: ASGIApp = super().build_middleware_stack().app  # type: ignore[attr-defined]
        return inner


async def _no_route(request: Request, error: Exception) -> Any:
    assert isinstance(error, HTTPException)
    message = f"{request.method} {request.scope['path'][:100]}: {error.detail}. /docs lists the routes."
    raise Refusal(error.status_code, message, headers=error.headers)


def create_app(settings: Settings, slot: Slot) -> ASGIApp:
    api = _Api(
        title="Trelliq",
        version=trelliq.__version__,
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        redirect_slashes=False,
    )
    api.add_exception_handler(HTTPException, _no_route)
    for module in _ROUTES:
        api.include_router(module.router)
    paths = Paths(route.path for module in _ROUTES for route in module.router.routes)
    gate = Gate(api, settings, slot, paths=paths, open_paths=_OPEN_PATHS, admin_paths=admin.PATHS)
    api.state.responses = Store()
    api.state.metrics = gate.metrics
    return gate
