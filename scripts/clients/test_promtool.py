"""Prometheus's own check of the metrics."""

import shutil
import subprocess

import httpx
from conftest import Server


def test_promtool_objects_only_to_vllms_names(server: Server) -> None:
    assert shutil.which("promtool"), "put Prometheus's promtool on the PATH"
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
    assert objections, "promtool read no metrics"
    assert [
        line
        for line in objections
        if not (line.startswith("vllm:") and "should not contain ':'" in line)
    ] == []
