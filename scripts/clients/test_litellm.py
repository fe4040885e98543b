# mypy: allow-untyped-decorators, allow-subclassing-any
"""LiteLLM, through its providers for chat completions, Responses and Messages."""

import json
from typing import Any, Literal

import litellm
import pydantic
import pytest
from conftest import Server

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TOOL = {
    "type": "function",
    "function": {
        "name": "get_temperature",
        "description": "Returns the temperature in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}},
            "required": ["city"],
        },
    },
}

pytestmark = [
    pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"]),
    pytest.mark.parametrize("provider", ["openai", "openai/responses", "anthropic"]),
]


class Capital(pydantic.BaseModel):
    city: Literal["Lima", "Paris", "Tokyo"]


def ask(server: Server, provider: str, stream: bool, **fields: Any) -> Any:
    reply = litellm.completion(
        model=f"{provider}/{server.model}",
        api_base=server.url if provider == "anthropic" else f"{server.url}/v1",
        stream=stream,
        **fields,
    )
    if stream:
        reply = litellm.stream_chunk_builder(list(reply))
    return reply.choices[0]


def test_an_answer(greedy: Server, provider: str, stream: bool) -> None:
    choice = ask(greedy, provider, stream, messages=QUESTION, max_tokens=16)
    assert "Paris" in choice.message.content


def test_a_response_format(greedy: Server, provider: str, stream: bool) -> None:
    choice = ask(greedy, provider, stream, messages=QUESTION, response_format=Capital)
    Capital.model_validate_json(choice.message.content)


def test_a_tool_loop(tool_user: Server, provider: str, stream: bool) -> None:
    messages = [{"role": "user", "content": "What is the temperature in Lima?"}]
    choice = ask(tool_user, provider, stream, messages=messages, tools=[TOOL])
    assert choice.finish_reason == "tool_calls"
    [call] = choice.message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Lima"}

    result = {"role": "tool", "tool_call_id": call.id, "content": "17 degrees Celsius"}
    messages += [choice.message, result]
    choice = ask(tool_user, provider, stream, messages=messages, tools=[TOOL])
    assert choice.finish_reason == "stop"
    assert "17" in choice.message.content
