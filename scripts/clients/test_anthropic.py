# mypy: allow-untyped-decorators, allow-subclassing-any
"""Anthropic's SDK."""

from typing import Any, Literal

import anthropic
import pydantic
import pytest
from conftest import Server

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Capital(pydantic.BaseModel):
    city: Literal["Lima", "Paris", "Tokyo"]


def ask(server: Server, stream: bool, **fields: Any) -> Any:
    messages = anthropic.Anthropic(base_url=server.url).messages
    fields = {"model": server.model, "max_tokens": 32, "messages": QUESTION, **fields}
    if not stream:
        return messages.parse(**fields)
    with messages.stream(**fields) as events:
        return events.get_final_message()


@both_ways
def test_an_answer_has_its_stop_and_the_counted_tokens(
    greedy: Server, stream: bool
) -> None:
    reply = ask(greedy, stream, stop_sequences=["."])
    assert "Paris" in reply.content[0].text
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", ".")
    messages = anthropic.Anthropic(base_url=greedy.url).messages
    counted = messages.count_tokens(model=greedy.model, messages=QUESTION)
    usage = reply.usage
    assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens


@both_ways
def test_a_forced_call_obeys_its_schema(greedy: Server, stream: bool) -> None:
    tool = {"name": "answer", "input_schema": Capital.model_json_schema()}
    reply = ask(
        greedy, stream, tools=[tool], tool_choice={"type": "tool", "name": "answer"}
    )
    assert reply.stop_reason == "tool_use"
    Capital.model_validate(reply.content[0].input)


@both_ways
def test_an_output_format_fills_a_pydantic_model(greedy: Server, stream: bool) -> None:
    assert isinstance(ask(greedy, stream, output_format=Capital).parsed_output, Capital)


@both_ways
def test_the_tool_runner_calls_a_tool_and_answers(
    tool_user: Server, stream: bool
) -> None:
    asked: list[str] = []

    @anthropic.beta_tool
    def get_temperature(city: str) -> str:
        """Returns the temperature in a city."""
        asked.append(city)
        return "17 degrees Celsius"

    runner = anthropic.Anthropic(base_url=tool_user.url).beta.messages.tool_runner(
        model=tool_user.model,
        max_tokens=64,
        max_iterations=3,
        messages=[{"role": "user", "content": "What is the temperature in Lima?"}],
        tools=[get_temperature],
        stream=stream,
    )
    reply = runner.until_done()
    assert asked == ["Lima"]
    assert reply.stop_reason == "end_turn"
    assert "17" in reply.content[0].text


def test_errors_become_the_sdks_exceptions(greedy: Server) -> None:
    with pytest.raises(anthropic.NotFoundError, match="does not exist"):
        ask(greedy, False, model="other")
    with pytest.raises(anthropic.BadRequestError, match="max_tokens"):
        ask(greedy, True, max_tokens=0)
    with pytest.raises(anthropic.AuthenticationError):
        stranger = anthropic.Anthropic(base_url=greedy.url, api_key="wrong")
        stranger.messages.count_tokens(model=greedy.model, messages=QUESTION)
