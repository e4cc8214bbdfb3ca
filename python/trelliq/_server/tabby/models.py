"""Which models there are, and what the loaded one is like."""

import asyncio
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel

from trelliq._server.bodies import new_router
from trelliq._server.errors import Refusal
from trelliq._server.served import Served
from trelliq._server.service import CurrentService, Service
from trelliq._server.tabby.folder import ModelsFolder

router = new_router()


class Parameters(BaseModel):
    max_seq_len: int
    cache_size: int
    cache_mode: str
    max_batch_size: int
    chunk_size: int | None
    rope_scale: float = 1
    rope_alpha: float = 1
    prompt_template_content: str | None
    use_vision: bool
    tool_format: str
    draft_mode: str


class Card(BaseModel):
    """With the fields of OpenAI's, Anthropic's and TabbyAPI's, so that each one's clients can read it."""

    id: str
    display_name: str
    object: Literal["model"] = "model"
    type: Literal["model"] = "model"
    owned_by: str = "trelliq"
    created: int = 0
    created_at: datetime = datetime.fromtimestamp(0, UTC)
    max_model_len: int | None = None
    meta: dict[str, int] | None = None
    parameters: Parameters | None = None


class Cards(BaseModel):
    object: Literal["list"] = "list"
    data: list[Card]
    has_more: bool = False


class Permission(BaseModel):
    permission: Literal["admin", "api"]


def _card(served: Served) -> Card:
    llm, options = served.llm, served.recipe.options
    stats = llm.stats()
    cache = options.get("cache", "f16")
    return Card(
        id=served.name,
        display_name=served.name,
        created=served.created,
        created_at=datetime.fromtimestamp(served.created, UTC),
        # Clients look for the context where vLLM and llama.cpp have it.
        max_model_len=llm.context,
        meta={"n_ctx": llm.context, "n_ctx_train": llm.info.max_context, "n_vocab": llm.info.vocab_size},
        parameters=Parameters(
            max_seq_len=llm.context,
            cache_size=max(64 * stats.pages, llm.context),
            cache_mode="FP16" if cache == "f16" else cache.upper(),
            max_batch_size=stats.max_sequences,
            chunk_size=options.get("chunk_tokens"),
            prompt_template_content=served.dialogue.template_source,
            use_vision=llm.max_image_tokens > 0,
            tool_format=served.dialogue.tool_format,
            draft_mode="disabled" if llm.draft == "off" else llm.draft,
        ),
    )


async def _loadable(service: Service) -> list[str]:
    if not service.is_admin:
        return []
    first, root = service.slot.defaults, service.settings.models_folder
    names = [] if root is None else await asyncio.to_thread(ModelsFolder(root).names)
    return list(dict.fromkeys([first.name, *names])) if first.source else names


async def _cards(service: Service) -> list[Card]:
    names = await _loadable(service)
    served = service.slot.served
    others = [Card(id=name, display_name=name) for name in names if served is None or name != served.name]
    return others if served is None else [_card(served), *others]


@router.get("/v1/models")
@router.get("/v1/model/list")
async def list_models(service: CurrentService) -> Cards:
    """The loaded model, and with the admin key those that can be loaded."""
    return Cards(data=await _cards(service))


@router.get("/v1/models/{name:path}")
async def get_model(name: str, service: CurrentService) -> Card:
    for card in await _cards(service):
        if card.id == name:
            return card
    raise Refusal(404, f"There is no model {name[:100]!r}. GET /v1/models lists them.", code="model_not_found")


@router.get("/v1/model/draft/list")
async def list_draft_models(service: CurrentService) -> Cards:
    """Any model that can be loaded can draft."""
    return Cards(data=[Card(id=name, display_name=name) for name in await _loadable(service)])


@router.get("/v1/model")
async def get_loaded_model(service: CurrentService) -> Card:
    return _card(service.served)


@router.get("/props")
async def get_properties(service: CurrentService) -> dict[str, Any]:
    served = service.served
    return {
        "total_slots": served.llm.stats().max_sequences,
        "model_path": served.name,
        "chat_template": served.dialogue.template_source or "",
        "default_generation_settings": {"n_ctx": served.llm.context},
        "modalities": {"vision": served.llm.max_image_tokens > 0},
    }


@router.get("/v1/auth/permission")
async def get_permission(service: CurrentService) -> Permission:
    return Permission(permission="admin" if service.is_admin else "api")
