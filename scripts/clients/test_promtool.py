# mypy: allow-untyped-decorators
"""Prometheus's own check of the metrics."""

import shutil
import subprocess

import httpx
import pytest
from conftest import Server


@pytest.mark.skipif(
    shutil.which("promtool") is None, reason="promtool is not installed"
)
def test_promtool_objects_only_to_vllms_names(server: Server) -> None:
    metrics = httpx.get(f"{server.url}/metrics").raise_for_status().text
    assert "belay_plugin_restarts_total" in metrics
    check = subprocess.run(
        ["promtool", "check", "metrics"],
        input=metrics,
        capture_output=True,
        text=True,
        check=False,
    )
    objections = (check.stdout + check.stderr).splitlines()
    assert [
        line
        for line in objections
        if not (line.startswith("vllm:") and "should not contain ':'" in line)
    ] == []
