"""The models that a server has loaded. Each loads on first use, once, however many ask for it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Generic, TypeVar

T = TypeVar("T")


class ModelPool(Generic[T]):
    def __init__(self, load: Callable[[str, Path], T]) -> None:
        self._load = load
        self._models: dict[Path, Future[T]] = {}
        self._lock = threading.Lock()
        self._loading = threading.Lock()  # one at a time, so that each sees the memory left for it

    def get(self, name: str, path: Path) -> "Future[T]":
        """Returns at once. A load that failed is tried again by the next caller."""
        with self._lock:
            if path not in self._models:
                model = self._models[path] = Future[T]()
                model.set_running_or_notify_cancel()  # one caller giving up cannot cancel it
                threading.Thread(target=self._fill, args=(model, name, path)).start()
            return self._models[path]

    def loaded(self) -> list[T]:
        with self._lock:
            return [model.result() for model in self._models.values() if model.done()]

    def _fill(self, model: "Future[T]", name: str, path: Path) -> None:
        try:
            with self._loading:
                model.set_result(self._load(name, path))
        except BaseException as error:
            with self._lock:
                del self._models[path]
            model.set_exception(error)
