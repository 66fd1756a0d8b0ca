"""Carries replies from the engine's thread to a caller's thread or event loop.

Both functions run their requests together and yield (index, delta). A caller who stops listening,
for whatever reason, cancels whatever is unfinished.
"""

import queue
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from mlxcel.tasks.generation.engine import Engine
from mlxcel.tasks.generation.reply import Request
from mlxcel.tasks.generation.results import Delta

_Event = tuple[int, Delta | Exception]


def stream(engine: Engine, requests: Sequence[Request]) -> Generator[tuple[int, Delta], None, None]:
    events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
    with _submitted(engine, requests, lambda index, item: events.put((index, item))) as unfinished:
        while unfinished:
            yield _checked(events.get(), unfinished)


async def astream(
    engine: Engine, requests: Sequence[Request]
) -> AsyncGenerator[tuple[int, Delta], None]:
    import asyncio  # slow to import, and already there for anyone who gets here

    events: asyncio.Queue[_Event] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def deliver(index: int, item: Delta | Exception) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(events.put_nowait, (index, item))

    with _submitted(engine, requests, deliver) as unfinished:
        while unfinished:
            yield _checked(await events.get(), unfinished)


@contextmanager
def _submitted(
    engine: Engine, requests: Sequence[Request], deliver: Callable[[int, Delta | Exception], None]
) -> Iterator[set[int]]:
    replies = []
    try:
        for index, request in enumerate(requests):
            replies.append(engine.submit(request, partial(deliver, index)))
        yield set(range(len(requests)))
    finally:
        for reply in replies:
            engine.cancel(reply)


def _checked(event: _Event, unfinished: set[int]) -> tuple[int, Delta]:
    index, item = event
    if isinstance(item, Exception):
        raise item
    if item.completion:
        unfinished.remove(index)
    return index, item
