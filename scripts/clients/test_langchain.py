# mypy: allow-untyped-decorators, allow-subclassing-any
"""LangChain's ChatOpenAI."""

from typing import Literal

import pydantic
import pytest
from conftest import Server
from langchain_openai import ChatOpenAI

QUESTION = "What is the capital of France?"


@pytest.fixture
def chat(server: Server) -> ChatOpenAI:
    return ChatOpenAI(
        base_url=f"{server.url}/v1",
        api_key=pydantic.SecretStr(server.key),
        model=server.model,
        temperature=0,
        max_completion_tokens=64,
        max_retries=0,
        stream_usage=True,
    )


def test_a_stream_adds_up_to_the_whole_answer(chat: ChatOpenAI) -> None:
    whole = chat.invoke(QUESTION, stop=["."])
    first, *rest = chat.stream(QUESTION, stop=["."])
    streamed = sum(rest, first)
    assert "Paris" in whole.content
    assert streamed.content == whole.content
    assert streamed.usage_metadata is not None and whole.usage_metadata is not None
    assert (
        streamed.usage_metadata["total_tokens"] == whole.usage_metadata["total_tokens"]
    )


class Capital(pydantic.BaseModel):
    """A country's capital."""

    city: Literal["Lima", "Paris", "Tokyo"]
    coastal: bool


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output_fills_a_pydantic_model(
    chat: ChatOpenAI, method: Literal["json_schema", "function_calling"]
) -> None:
    assert isinstance(
        chat.with_structured_output(Capital, method=method).invoke(QUESTION), Capital
    )
