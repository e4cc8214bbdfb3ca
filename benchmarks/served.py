"""A server process for the benchmarks, and a client that is light enough not to be what they measure."""

import asyncio
import contextlib
import json
import re
import subprocess
import sys
import threading
from collections.abc import AsyncGenerator, Iterator, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Server:
    port: int
    process: int

    async def lines(self, path: str, body: Mapping[str, object] | None = None) -> AsyncGenerator[bytes, None]:
        """Of the response, its status line first. Closing this drops the connection."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port, limit=1 << 26)
        try:
            data = b"" if body is None else json.dumps(body).encode()
            head = f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
            # A small event is a chunk of its own, so chunks' sizes come as lines between them.
            async for line in reader:
                yield line
        finally:
            writer.close()

    async def metrics(self) -> dict[str, float]:
        pairs = [line.decode().rpartition(" ") async for line in self.lines("/metrics")]
        return {name: float(value) for name, _, value in pairs if name.startswith(("trelliq_", "process_"))}


@contextlib.contextmanager
def start_server(folder: str, *options: object) -> Iterator[Server]:
    command = [sys.executable, "-m", "trelliq", "serve", folder, "--port", "0", *map(str, options)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        try:
            for line in process.stderr:
                if listening := re.search(r"Listening on .*:(\d+)", line):
                    break
                print(line, end="", file=sys.stderr)
            else:
                raise SystemExit("The server didn't start.")
            # It logs as it does for users, so its lines must be read.
            reader = threading.Thread(target=_pass_on_faults, args=[process.stderr])
            reader.start()
            yield Server(int(listening[1]), process.pid)
            process.terminate()
            reader.join()
        finally:
            process.terminate()


def _pass_on_faults(log: Iterator[str]) -> None:
    for line in log:
        if " seconds=" not in line and "Stopped" not in line:
            print(line, end="", file=sys.stderr)
