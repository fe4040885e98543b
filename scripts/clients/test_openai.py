# mypy: allow-untyped-decorators, allow-subclassing-any
"""The openai SDK."""

from typing import Any, Literal

import openai
import pydantic
import pytest
from conftest import Server

QUESTION: list[Any] = [{"role": "user", "content": "What is the capital of France?"}]


class Capital(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    continent: Literal["Africa", "Asia", "Europe"]
    coastal: bool


@pytest.fixture
def client(server: Server) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key, max_retries=0)


def test_the_model_is_listed(client: openai.OpenAI, server: Server) -> None:
    assert [model.id for model in client.models.list()] == [server.model]


def test_a_stream_adds_up_to_the_whole_answer(
    client: openai.OpenAI, server: Server
) -> None:
    request: Any = {
        "model": server.model,
        "messages": QUESTION,
        "temperature": 0,
        "max_completion_tokens": 16,
    }
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(
        **request, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.get_final_completion()

    assert "Paris" in whole.choices[0].message.content
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.choices[0].finish_reason == whole.choices[0].finish_reason
    assert streamed.usage is not None
    assert streamed.usage.total_tokens == whole.usage.total_tokens


def test_completions_take_several_prompts_and_samples(
    client: openai.OpenAI, server: Server
) -> None:
    prompts = ["One, two,", "Red, green,"]
    reply = client.completions.create(
        model=server.model,
        prompt=prompts,
        n=2,
        echo=True,
        logprobs=1,
        max_tokens=3,
        seed=1,
    )
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    for choice in reply.choices:
        assert choice.text.startswith(prompts[choice.index // 2])
        assert choice.logprobs is not None
        assert "".join(choice.logprobs.tokens or []) == choice.text


def test_a_forced_tool_call_is_parsed_and_can_be_answered(
    client: openai.OpenAI, server: Server
) -> None:
    request: Any = {
        "model": server.model,
        "tools": [openai.pydantic_function_tool(Capital)],
        "temperature": 0,
        "max_completion_tokens": 96,
    }
    with client.chat.completions.stream(
        **request, messages=QUESTION, tool_choice="required", parallel_tool_calls=False
    ) as stream:
        choice = stream.get_final_completion().choices[0]
    assert choice.finish_reason == "tool_calls"
    (call,) = choice.message.tool_calls or []
    assert isinstance(call.function.parsed_arguments, Capital)

    result: Any = {"role": "tool", "tool_call_id": call.id, "content": "Noted."}
    reply = client.chat.completions.create(
        **request | {"max_completion_tokens": 2},
        messages=[*QUESTION, choice.message, result],
        tool_choice="none",
    )
    assert reply.choices[0].message.content


def test_mistakes_raise_the_sdks_own_errors(
    client: openai.OpenAI, server: Server
) -> None:
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="absent", messages=QUESTION)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 1024"):
        client.completions.create(model=server.model, prompt="word " * 2000)
    with pytest.raises(openai.APIStatusError, match="larger than 16 MiB"):
        client.completions.create(model=server.model, prompt="a" * (32 << 20))


def test_structured_parse_fills_a_pydantic_model(
    client: openai.OpenAI, server: Server
) -> None:
    reply = client.chat.completions.parse(
        model=server.model,
        messages=QUESTION,
        response_format=Capital,
        temperature=0,
        max_completion_tokens=96,
    )
    assert isinstance(reply.choices[0].message.parsed, Capital)
