"""Uses up what the server needs, for a while: its descriptors, its disk or its shared memory."""

import asyncio
import resource
import subprocess
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from benchmarks.soak.outcomes import OutcomeLog, expect
from benchmarks.soak.traffic import Traffic

SHARED_MEMORY = Path("/dev/shm")
DESCRIPTORS, SILENT_CONNECTIONS = 256, 300
FULL_SECONDS = 5


def mount_small(folder: Path, megabytes: int) -> None:
    """Only in a mount namespace of the soak's own."""
    options = f"size={megabytes}m"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], check=True)


class Exhaustion:
    def __init__(self, traffic: Traffic, log: OutcomeLog, server: psutil.Process) -> None:
        self._traffic, self._log, self._server = traffic, log, server

    async def silent_connections(self, port: int) -> None:
        limits = self._server.rlimit(resource.RLIMIT_NOFILE)
        self._server.rlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, limits[1]))
        with ExitStack() as undo:
            undo.callback(self._server.rlimit, resource.RLIMIT_NOFILE, limits)
            for _ in range(SILENT_CONNECTIONS):
                _, writer = await asyncio.open_connection("127.0.0.1", port)
                undo.enter_context(closing(writer))
            await self._traffic.stream()

    async def full_disk(self, data: Path) -> None:
        """One job is cancelled meanwhile. The clients' own job must go on afterwards."""
        file, batch = await self._traffic.submit(dict.fromkeys(map(str, range(500)), "desert"))
        with self._log.excusing("storage_error"), ExitStack() as undo:
            undo.callback(_fill(data).unlink)
            await asyncio.sleep(FULL_SECONDS)
            await self._traffic.request("POST", f"/v1/batches/{batch['id']}/cancel")
            batch = await self._traffic.ended(batch)
            expect(batch["status"], "cancelled")
        for id in filter(None, (file["id"], batch["output_file_id"], batch["error_file_id"])):
            await self._traffic.request("DELETE", f"/v1/files/{id}")

    async def full_shared_memory(self) -> None:
        """Only tasks need it. Chats and jobs must not fail."""
        with self._log.excusing("out_of_memory"), ExitStack() as undo:
            undo.callback(_fill(SHARED_MEMORY).unlink)
            await self._traffic.stream()
            await asyncio.sleep(FULL_SECONDS)


def _fill(folder: Path) -> Path:
    with (filler := folder / "filler").open("wb", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(2**20))
    return filler
