"""Binds the port, loads the model, and serves until a signal comes."""

import asyncio
import logging
import socket
from types import FrameType

import uvicorn

from mlxcel.core import MlxcelError
from mlxcel.server.app import create_app
from mlxcel.server.guard import is_loopback
from mlxcel.server.models import Models
from mlxcel.server.settings import Settings

log = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 5


def serve(settings: Settings) -> None:
    with _bind(settings.host, settings.port) as listener:  # first, so that a taken port fails fast
        app = create_app(settings, Models(settings))
        if not settings.api_keys and not is_loopback(settings.host):
            log.warning("anyone who can reach %s may use this server; see --api-key", settings.host)
        config = uvicorn.Config(
            app,
            lifespan="off",
            log_config=None,
            access_log=False,
            date_header=False,
            server_header=False,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        _QuietServer(config).run([listener])


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM
        )[0]
        # asyncio turns off Nagle's delay only for a socket that names its protocol.
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise MlxcelError(
            f"cannot listen on {host}:{port} ({error}); choose another --port or --host"
        ) from None
    return listener


class _QuietServer(uvicorn.Server):
    """Uvicorn wakes ten times a second to look for a signal. This waits for one instead."""

    _signalled: tuple[asyncio.AbstractEventLoop, asyncio.Event] | None = None

    async def main_loop(self) -> None:
        host, port = self.servers[0].sockets[0].getsockname()[:2]
        log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        self._signalled = asyncio.get_running_loop(), asyncio.Event()
        if not await self.on_tick(0):
            await self._signalled[1].wait()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        if self._signalled:
            loop, event = self._signalled
            loop.call_soon_threadsafe(event.set)
