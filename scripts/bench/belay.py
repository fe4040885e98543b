"""Time `belay serve` from outside, over HTTP on loopback."""

import json
import random
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from cells import WARM_UP_TOKENS, Rates, Workload
from commands import BenchError, last_line

HOST = "127.0.0.1"
TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Belay:
    binary: Path
    checkpoint: Path
    threads: int

    def run(self, workload: Workload, width: str) -> Rates:
        config = json.loads((self.checkpoint / "config.json").read_text())
        with self._serve(width) as port:
            _complete(port, Workload(1, WARM_UP_TOKENS, 1), config["vocab_size"])
            return _complete(port, workload, config["vocab_size"])

    @contextmanager
    def _serve(self, width: str) -> Iterator[int]:
        with socket.create_server((HOST, 0)) as unused:
            port: int = unused.getsockname()[1]
        command = [str(self.binary), "serve", str(self.checkpoint), "--device=cpu"]
        command += [f"--host={HOST}", f"--port={port}", f"--threads={self.threads}"]
        command.append("--served-model-name=bench")
        if width != "16-bit":
            command.append(f"--quantization={width}")
        with (
            tempfile.TemporaryFile("w+") as log,
            subprocess.Popen(command, stdout=log, stderr=log) as server,
        ):
            try:
                deadline = time.monotonic() + TIMEOUT_SECONDS
                while not _healthy(port):
                    if server.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        raise BenchError(f"belay serve: {last_line(log.read())}")
                    time.sleep(0.05)
                yield port
            finally:
                server.terminate()


def _healthy(port: int) -> bool:
    with closing(HTTPConnection(HOST, port, timeout=1)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False


def _complete(port: int, workload: Workload, vocab_size: int) -> Rates:
    """Send every prompt in one request, so that the streams start together."""
    body = {
        "model": "bench",
        "prompt": [
            random.choices(range(vocab_size), k=workload.prompt)
            for _ in range(workload.streams)
        ],
        "max_tokens": 1 + workload.steps,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
        "stream": True,
    }
    text, headers = json.dumps(body), {"Content-Type": "application/json"}
    with closing(HTTPConnection(HOST, port, timeout=TIMEOUT_SECONDS)) as connection:
        start = time.perf_counter()
        connection.request("POST", "/v1/completions", text, headers)
        response = connection.getresponse()
        if response.status != 200:
            raise BenchError(f"belay serve: {response.read().decode()}")
        # Parsing waits for the end, as the client shares the server's cores.
        lines = [(time.perf_counter() - start, line) for line in response]
    return rates_of(workload, lines)


def rates_of(workload: Workload, lines: list[tuple[float, bytes]]) -> Rates:
    """Prefill ends when every stream has a token, and decode with the last one."""
    started: set[int] = set()
    prefilled = ended = 0.0
    total = decoded = 0
    for seconds, line in lines:
        if not line.startswith(b"data: {"):
            continue
        for choice in json.loads(line.removeprefix(b"data: ")).get("choices", []):
            count = len(choice.get("token_ids", []))
            total += count
            if not count:
                continue
            if len(started) < workload.streams:
                started.add(choice["index"])
                prefilled = seconds
            else:
                decoded, ended = decoded + count, seconds
    if total != (expected := workload.streams * (1 + workload.steps)):
        raise BenchError(f"belay serve sent {total} tokens, not {expected}")
    return Rates(
        workload.streams * workload.prompt / prefilled, decoded / (ended - prefilled)
    )
