"""The embedded Prefect server's own process, which `server.py` starts as a script.

It is given a listening socket and a control socket. It imports Prefect at once, but opens the database only when
asked to start. It answers each request with one byte, and ends when the control socket closes, as it does however
the parent ends.
"""

import asyncio
import gc
import os
import signal
import socket
import sqlite3
import stat
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from typing import Any

_POLL_SECONDS = 0.05
_STALL_SECONDS = 10
_STOP_SECONDS = 3
_OTHERS_START_SECONDS = 600


class Control:
    """Listens to the parent on a thread of its own."""

    def __init__(self, link: socket.socket) -> None:
        self.link = link
        self.asked, self.closed = threading.Event(), threading.Event()
        self.database_open = False
        threading.Thread(target=self._listen, daemon=True).start()

    def answer(self) -> None:
        self.asked.clear()
        try:
            self.link.sendall(b".")
        except OSError:
            self.closed.set()

    def _listen(self) -> None:
        try:
            while self.link.recv(1):
                self.asked.set()
        except OSError:
            pass
        self.closed.set()
        if not self.database_open:  # Otherwise a migration may be under way, and must not be cut short.
            os._exit(0)


async def wait_until_recorded() -> None:
    """Wait until every event that has arrived is handled. Task runs reach the database only as events."""
    from prefect.server.utilities.messaging.memory import METRICS

    seen, changed = None, time.monotonic()
    while time.monotonic() - changed < _STALL_SECONDS:
        await asyncio.sleep(_POLL_SECONDS)
        counts = METRICS["events"]["published"], METRICS["events"]["consumed"]
        if counts != seen:
            seen, changed = counts, time.monotonic()
        elif counts[1] >= counts[0]:
            return


async def serve(app: Any, listener: socket.socket, control: Control) -> None:
    import uvicorn
    from prefect.settings import get_current_settings

    from headrace.storage.writing.locking import locked

    config = uvicorn.Config(app, log_level="error", lifespan="on", timeout_graceful_shutdown=_STOP_SECONDS)

    class Server(uvicorn.Server):
        def handle_exit(self, number: int, frame: Any) -> None:
            """It ends when the control socket closes."""

    server = Server(config)
    # Two servers that migrate one SQLite file at once leave it broken.
    lock = get_current_settings().home / "headrace-start.lock"
    with locked(lock, "Another embedded server is still starting.", wait_seconds=_OTHERS_START_SECONDS):
        control.database_open = True
        serving = asyncio.create_task(server.serve([listener]))
        while not (server.started or serving.done()):
            await asyncio.sleep(_POLL_SECONDS)
    while not (control.closed.is_set() or serving.done()):
        if control.asked.is_set():
            await wait_until_recorded()
            control.answer()
        await asyncio.sleep(_POLL_SECONDS)
    await wait_until_recorded()
    server.should_exit = True
    await serving


def make_private(home: Path) -> None:
    """Whoever can write to the database can have the owner run their code, without the password."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = home.stat()
    is_shared = status.st_mode & stat.S_ISVTX  # The sticky bit marks a folder like /tmp.
    if is_shared or status.st_uid != os.geteuid():
        raise PermissionError(
            f"{home} belongs to another user, or to all, so its records would not be private"
        )
    if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        home.chmod(0o700)
    database = home / "prefect.db"
    database.touch(mode=0o600)
    database.chmod(0o600)  # SQLite gives its other files the same mode.


def may_have_automations(settings: Any) -> bool:
    """The services that run them take a second to start, and to handle a run's events."""
    database = settings.home / "prefect.db"
    if not settings.server.database.connection_url.get_secret_value().endswith(f"///{database}"):
        return True
    try:
        with closing(sqlite3.connect(database)) as connection:
            return connection.execute("SELECT 1 FROM automation WHERE enabled").fetchone() is not None
    except sqlite3.Error:
        return bool(database.stat().st_size)


def main(listener_fd: str, control_fd: str, mode: str) -> None:
    control = Control(socket.socket(fileno=int(control_fd)))
    # Slurm and systemd signal every process of a job at once, and the run has yet to record that it was stopped.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    gc.disable()  # Nothing that these imports make is garbage.
    from prefect.server.api.server import create_app
    from prefect.settings import (
        PREFECT_API_SERVICES_TRIGGERS_ENABLED,
        get_current_settings,
        temporary_settings,
    )

    control.asked.wait()
    settings = get_current_settings()
    make_private(settings.home)
    is_idle = mode == "ephemeral" and not may_have_automations(settings)
    with temporary_settings({PREFECT_API_SERVICES_TRIGGERS_ENABLED: False} if is_idle else {}):
        app = create_app(ephemeral=mode == "ephemeral")
        gc.freeze()
        gc.enable()
        asyncio.run(serve(app, socket.socket(fileno=int(listener_fd)), control))
    os._exit(0)  # The database is closed; tearing down the interpreter would only keep the parent waiting.


if __name__ == "__main__":
    main(*sys.argv[1:])
