"""The guidellm benchmark."""

import json
import subprocess
import sys
from pathlib import Path

from conftest import Server

REQUESTS, OUTPUT_TOKENS = 6, 8


def test_a_benchmark_runs_without_errors(server: Server, tmp_path: Path) -> None:
    report = tmp_path / "report.json"
    options = {
        "backend": f"kind=openai_http,target={server.url},api_key={server.key}",
        "profile": "kind=concurrent,streams=3",
        "constraint": f"kind=max_requests,count={REQUESTS}",
        "data": f"kind=synthetic_text,prompt_tokens=24,output_tokens={OUTPUT_TOKENS}",
        "output": f"kind=json,path={report}",
    }
    command = [
        str(Path(sys.executable).with_name("guidellm")),
        "run",
        "--disable-progress",
    ]
    subprocess.run(
        command + [f"--{k}={v}" for k, v in options.items()],
        cwd=tmp_path,
        check=True,
        timeout=600,
    )

    requests = json.loads(report.read_text())["benchmarks"][0]["requests"]
    assert not requests["errored"]
    assert [request["output_tokens"] for request in requests["successful"]] == [
        OUTPUT_TOKENS
    ] * REQUESTS
    assert all(
        request["time_to_first_token_ms"] > 0 for request in requests["successful"]
    )
