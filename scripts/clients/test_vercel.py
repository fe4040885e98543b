# mypy: allow-untyped-decorators
"""Vercel's AI SDK, with its OpenAI and Anthropic providers."""

import json
import subprocess
from pathlib import Path
from typing import Any

import pytest
from conftest import Server

pytestmark = [
    pytest.mark.parametrize("manner", ["whole", "streamed"]),
    pytest.mark.parametrize("provider", ["openai", "anthropic"]),
]


def ask(server: Server, provider: str, manner: str, task: str) -> Any:
    script = Path(__file__).parent / "vercel" / "ask.js"
    command = ["node", str(script), server.url, server.model, provider, manner, task]
    return json.loads(subprocess.check_output(command))


def test_an_object_obeys_its_schema(greedy: Server, provider: str, manner: str) -> None:
    reply = ask(greedy, provider, manner, "object")
    assert reply["output"]["city"] in ("Lima", "Paris", "Tokyo")


def test_a_tool_loop(tool_user: Server, provider: str, manner: str) -> None:
    reply = ask(tool_user, provider, manner, "loop")
    assert reply["asked"] == ["Lima"]
    assert reply["finishReason"] == "stop"
    assert "17" in reply["output"]
