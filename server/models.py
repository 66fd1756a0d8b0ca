"""Which model answers a request. A request can name a model, but never a path."""

import asyncio
import logging
import time
from pathlib import Path
from typing import Any

from mlxcel.core import EngineFailed, InvalidRequest, ModelNotFound
from mlxcel.core.hub import local
from mlxcel.core.hub.names import ModelName
from mlxcel.core.pool import ModelPool
from mlxcel.server.settings import Settings
from mlxcel.tasks import ChatPipeline
from mlxcel.tasks.loading import DEFAULT, load_planned, plan, resolve

log = logging.getLogger(__name__)


class Models:
    """Creating this loads the model of `-m`, if there is one."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._started = int(time.time())
        self.pool: ModelPool[Any] = ModelPool(self._load)
        self._served: tuple[str, Path] | None = None
        if settings.model is not None:
            name, path = resolve(settings.model, settings.load)
            self._served = settings.alias or name, path
            self.pool.get(*self._served).result()

    async def chat(self, wanted: str | None) -> ChatPipeline:
        name, path = await asyncio.to_thread(self._find, wanted)
        model = await asyncio.wrap_future(self.pool.get(name, path))
        if not isinstance(model, ChatPipeline):
            raise InvalidRequest(f"{name} is not a chat model; name one that is", "model")
        if model.engine.failure:
            raise EngineFailed(model.engine.failure)
        return model

    def failure(self) -> str | None:
        failed = (model for model in self._chats() if model.engine.failure)
        return next((f"{model.name}: {model.engine.failure}" for model in failed), None)

    def close(self) -> None:
        for model in self._chats():
            model.engine.close("the server is shutting down; try again when it is back")

    def available(self) -> dict[str, int]:
        """Each name that a request may use, with the time when its model arrived."""
        served = {self._served[0]: self._started} if self._served else {}
        return served | {str(model.name): model.modified for model in local.list_models()}

    def _chats(self) -> list[ChatPipeline]:
        return [model for model in self.pool.loaded() if isinstance(model, ChatPipeline)]

    def _find(self, wanted: str | None) -> tuple[str, Path]:
        if self._served and wanted == self._served[0]:
            return self._served
        if not wanted or wanted == DEFAULT:
            return self._served or resolve(DEFAULT, self._settings.load)
        if (name := ModelName.parse(wanted)) and (path := local.find(name)):
            return str(name), path
        if self._served:
            return self._served
        raise ModelNotFound(
            f"the model {wanted!r:.200} is not on disk; fetch it with `mlxcel pull OWNER/NAME`, "
            f"or ask for {DEFAULT!r} or a name from /v1/models"
        )

    def _load(self, name: str, path: Path) -> Any:
        started = time.perf_counter()
        if (name, path) != self._served:  # replies use the listed name, however it was asked for
            name = next((str(m.name) for m in local.list_models() if m.path == path), name)
        planned = plan(name, path, self._settings.load)
        model = load_planned(planned)
        seconds = time.perf_counter() - started
        log.info("loaded %s on the %s back end in %.1f s", name, planned.backend.name, seconds)
        return model
