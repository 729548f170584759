"""The Dask client through which parts become Prefect tasks."""

import asyncio
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import psutil
from prefect.settings import get_current_settings
from prefect_dask.client import PrefectDaskClient

from headrace.engine.worker import run_parts
from headrace.tasks.declaring import send_records
from headrace.tasks.parts import stream_parts

_LOOPBACK = ("127.0.0.1", "localhost", "::1")


class PartClient(PrefectDaskClient):
    """Asynchronous. It lives on the engine's Dask thread."""

    @classmethod
    async def connect(cls, address: str, **options: Any) -> "PartClient":
        client: PartClient = await cls(address, **options)
        # A worker that served a killed run is still connected to that run's server.
        await client.run(_send_records, 0, on_error="ignore")
        return client

    def submit(self, func: Any, *args: Any, **options: Any) -> Any:
        if func is stream_parts and not all(map(reaches_server, options["workers"])):
            func = run_parts
        return super().submit(func, *args, **options)  # type: ignore[no-untyped-call]

    def collect_records(self, seconds: float) -> None:
        """Have the workers send their last task states before they are stopped. Call it from another thread."""

        async def ask() -> None:
            await self.run(_send_records, seconds, on_error="ignore")

        with suppress(OSError, RuntimeError):  # Records are not worth a run, and the cluster may be gone.
            asyncio.run_coroutine_threadsafe(ask(), self.loop.asyncio_loop).result(seconds)


def reaches_server(worker: str) -> bool:
    """A server on loopback, as the embedded one is, cannot record what other machines do."""
    if urlsplit(get_current_settings().api.url or "//localhost").hostname not in _LOOPBACK:
        return True
    own = {each.address for addresses in psutil.net_if_addrs().values() for each in addresses}
    return urlsplit(worker).hostname in own.union(_LOOPBACK)


async def _send_records(seconds: float) -> None:
    await asyncio.to_thread(send_records, seconds)
