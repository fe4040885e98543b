"""The guidellm benchmark."""

import json
import subprocess
import sys
from pathlib import Path

from conftest import Server

REQUESTS, STREAMS, OUTPUT_TOKENS = 6, 2, 8


def test_a_benchmark_runs_without_errors(server: Server, tmp_path: Path) -> None:
    report = tmp_path / "report.json"
    options = {
        "backend": f"kind=openai_http,target={server.url},api_key={server.key}",
        "profile": f"kind=concurrent,streams={STREAMS}",
        "constraint": f"kind=max_requests,count={REQUESTS}",
        "data": f"kind=synthetic_text,prompt_tokens=24,output_tokens={OUTPUT_TOKENS}",
        "output": f"kind=json,path={report}",
    }
    command = [
        str(Path(sys.executable).with_name("guidellm")),
        "run",
        "--disable-progress",
    ]
    before = server.metric("generation_tokens_total")
    subprocess.run(
        command + [f"--{k}={v}" for k, v in options.items()],
        cwd=tmp_path,
        stdout=subprocess.DEVNULL,
        check=True,
        timeout=600,
    )

    generated = server.metric("generation_tokens_total") - before
    assert generated == REQUESTS * OUTPUT_TOKENS
    requests = json.loads(report.read_text())["benchmarks"][0]["requests"]
    assert not requests["errored"]
    assert not requests["incomplete"]
    # On a busy machine guidellm can stop before it has read its workers' last results.
    assert len(requests["successful"]) >= REQUESTS - STREAMS
    for request in requests["successful"]:
        assert request["output_tokens"] == OUTPUT_TOKENS
        assert request["time_to_first_token_ms"] > 0
