"""Runs uvicorn beside the model's thread, and ends both in good order."""

import asyncio
import socket
import threading
from typing import Any

import uvicorn

from ..backends.cpu.openmp import keep_to_this_thread
from ..hf.sentence_files import SentenceFiles
from . import limits
from .app import create_app
from .gate import Tasks
from .metrics import Metrics
from .options import Options
from .service import Service

_KEEP_ALIVE_SECONDS = 75  # It is longer than a client's, which could otherwise send on a connection as it closes.


def bound_socket(host: str, port: int) -> socket.socket:
    """Takes the port, so that a clash shows before a model is loaded. It refuses connections until it listens."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        if hasattr(socket, "SO_REUSEPORT"):  # On Windows, which lacks it, the next option would share the port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    return listener


class Server(uvicorn.Server):
    def __init__(
        self, model: Any, processor: Any, options: Options, sentence_files: SentenceFiles | None = None
    ) -> None:
        metrics, self._tasks, self._is_hurried = Metrics(), Tasks(), False
        self.service = Service(model, processor, sentence_files, options, metrics)
        config = uvicorn.Config(
            create_app(self.service, options, metrics, self._tasks),
            lifespan="off",
            http="h11",  # It limits the size of the headers, as httptools does not.
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=limits.SHUTDOWN_SECONDS + 2,  # This is for a client that has stopped reading.
        )
        super().__init__(config)

    def stop(self) -> None:
        """Gives the open requests a few seconds to finish. A second call takes those away."""
        self._is_hurried, self.should_exit = self.should_exit, True

    async def _cancel_later(self) -> None:
        for _ in range(10 * limits.SHUTDOWN_SECONDS):
            await asyncio.sleep(0 if self._is_hurried else 0.1)
        for task in self._tasks:
            task.cancel()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        canceller = asyncio.create_task(self._cancel_later())
        await super().shutdown(sockets)
        canceller.cancel()

    def _answer(self, listener: socket.socket) -> None:
        keep_to_this_thread()
        self.run([listener])

    def work(self, listener: socket.socket) -> None:
        """Runs the model on this thread, and HTTP on another, until `stop` is called."""
        thread = threading.Thread(target=self._answer, args=[listener], name="ipex_lowbit http", daemon=True)
        thread.start()
        self.service.worker.work_while(thread.is_alive)
        if not self.should_exit:
            raise OSError("the HTTP server has stopped by itself")
