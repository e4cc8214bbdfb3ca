"""The routes that need the admin key: loading, unloading and downloading models."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from pathlib import Path

from fastapi import Response
from pydantic import BaseModel, Field

from trelliq._server.bodies import Body, new_router
from trelliq._server.errors import Refusal, error_body
from trelliq._server.events import EventStream, event
from trelliq._server.service import CurrentService
from trelliq._server.tabby.folder import ModelsFolder
from trelliq._server.tabby.load_request import LoadRequest

_LOAD, _UNLOAD, _DOWNLOAD = PATHS = ("/v1/model/load", "/v1/model/unload", "/v1/download")

router = new_router()
_downloading = threading.Lock()


class DownloadRequest(Body):
    repo_id: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*/[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=200)
    repo_type: str = Field("model", pattern="^model$")
    revision: str = Field("", pattern=r"^([A-Za-z0-9_][A-Za-z0-9_.+-]*(/[A-Za-z0-9_][A-Za-z0-9_.+-]*)*)?$")
    folder_name: str = Field("", description="By default the repository's own name.")
    token: str = Field("", pattern=r"^[!-~]*$")


class Downloaded(BaseModel):
    download_path: str


@router.post(_LOAD, response_class=Response, responses={200: {"content": {"text/event-stream": {}}}})
async def load_model(body: LoadRequest, service: CurrentService) -> Response:
    """Replaces the loaded model. If the new one fails to load, the old one is loaded again."""
    slot = service.slot
    recipe = await asyncio.to_thread(body.recipe, slot.defaults, service.settings.models_folder)
    change = slot.change(recipe, drain=not body.skip_queue)

    async def events() -> AsyncGenerator[bytes, None]:
        yield event({"model_type": "model", "module": 1, "modules": 2, "status": "processing"})
        await asyncio.shield(change)
        for status in ("processing", "finished"):
            yield event({"model_type": "model", "module": 2, "modules": 2, "status": status})

    def failure(refusal: Refusal) -> bytes:
        return event(error_body(_LOAD, refusal))

    return EventStream(events(), failure)


@router.post(_UNLOAD)
async def unload_model(service: CurrentService) -> None:
    """Ends the running requests, and frees the model's memory."""
    service.slot.require()
    await asyncio.shield(service.slot.change(None, drain=False))


@router.post(_DOWNLOAD)
async def download_model(body: DownloadRequest, service: CurrentService) -> Downloaded:
    """Fetches the files that a model needs from the Hugging Face Hub into the models folder."""
    folder = ModelsFolder(service.settings.models_folder)
    name = body.folder_name or body.repo_id.partition("/")[2]
    path = await _detached(lambda: folder.download(body.repo_id, body.revision or "main", name, body.token or None))
    return Downloaded(download_path=str(path))


async def _detached(download: Callable[[], Path]) -> Path:
    """On a thread that the process doesn't wait for at exit, as a download can take hours and can be resumed."""
    if not _downloading.acquire(blocking=False):
        raise Refusal(409, "Another download is under way. Wait until GET /v1/model/list shows its model.")
    result: Future[Path] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            try:
                path = download()
            finally:
                _downloading.release()
            result.set_result(path)
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
