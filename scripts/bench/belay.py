"""Time `belay serve` from outside, over HTTP on loopback."""

import json
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from cells import WARM_UP_TOKENS, Prompts, Rates, Width, Workload
from commands import BenchError, last_line
from divergence import TOP, Scores
from model import Model

HOST = "127.0.0.1"
TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Server:
    """A running `belay serve`, which sleeps between runs."""

    port: int
    # The whole server once it has loaded, which bounds its weights.
    resident_bytes: int

    def time(self, prompts: Prompts, steps: int) -> Rates:
        """Send every prompt in one request, so that the streams start together."""
        lines = self._complete(
            prompt=prompts, max_tokens=1 + steps, return_token_ids=True, stream=True
        )
        return rates_of(Workload(len(prompts), len(prompts[0]), steps), lines)

    def score(self, tokens: list[int]) -> Scores:
        lines = self._complete(prompt=tokens, max_tokens=1, prompt_logprobs=TOP)
        choice = json.loads(b"".join(line for _, line in lines))["choices"][0]
        return [
            [
                (int(t), entry["logprob"])
                for t, entry in row.items()
                if entry["rank"] <= TOP
            ]
            for row in choice["prompt_logprobs"][1:]
        ]

    def _complete(self, **fields: object) -> list[tuple[float, bytes]]:
        return self.post("/v1/completions", temperature=0, ignore_eos=True, **fields)

    def post(self, route: str, **fields: object) -> list[tuple[float, bytes]]:
        """Return each line of the response, and the seconds until it came."""
        text = json.dumps({"model": "bench"} | fields)
        headers = {"Content-Type": "application/json"}
        with closing(HTTPConnection(HOST, self.port, TIMEOUT_SECONDS)) as connection:
            start = time.perf_counter()
            connection.request("POST", route, text, headers)
            response = connection.getresponse()
            if response.status != 200:
                raise BenchError(f"belay serve: {response.read().decode()}")
            # Parsing waits for the end, as the client shares the server's cores.
            return [(time.perf_counter() - start, line) for line in response]


@contextmanager
def serve(binary: Path, model: Model, width: Width, threads: int) -> Iterator[Server]:
    weights = model.gguf(width.gguf) if width.same_file else model.checkpoint
    flags = [f"--max-logprobs={TOP}"]
    if not width.same_file and width.name != "default":
        flags.append(f"--quantization={width.name}")
    with launch(binary, str(weights), threads, flags) as server:
        server.time([list(range(WARM_UP_TOKENS))], 1)
        yield server


@contextmanager
def launch(
    binary: Path, weights: str, threads: int, flags: list[str]
) -> Iterator[Server]:
    with socket.create_server((HOST, 0)) as unused:
        port: int = unused.getsockname()[1]
    command = [str(binary), "serve", weights, "--device=cpu", *flags]
    command += [f"--host={HOST}", f"--port={port}", f"--threads={threads}"]
    command.append("--served-model-name=bench")
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while not _healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    cause = last_line(Path(log.name).read_text())
                    raise BenchError(f"belay serve: {cause}")
                time.sleep(0.05)
            yield Server(port, _resident_bytes(process.pid))
        finally:
            process.terminate()


def _resident_bytes(pid: int) -> int:
    """Return the memory of a process and its descendants, without mapped files."""
    folder = Path(f"/proc/{pid}")
    own = re.findall(r"RssAnon:\s*(\d+) kB", (folder / "status").read_text())
    children = " ".join(f.read_text() for f in folder.glob("task/*/children")).split()
    return 1024 * int(own[0]) + sum(_resident_bytes(int(c)) for c in children)


def _healthy(port: int) -> bool:
    with closing(HTTPConnection(HOST, port, timeout=1)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False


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
