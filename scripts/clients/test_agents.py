# mypy: allow-untyped-decorators, allow-subclassing-any
"""OpenAI's Agents SDK, which uses the Responses API."""

import asyncio

import agents
import openai
import pydantic
import pytest
from conftest import Server


class Weather(pydantic.BaseModel):
    city: str
    celsius: int


@pytest.mark.parametrize("chained", [False, True], ids=["resent", "chained"])
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_an_agent_calls_a_tool_and_fills_its_output_type(
    tool_user: Server, stream: bool, chained: bool
) -> None:
    asked: list[str] = []

    @agents.function_tool
    def get_temperature(city: str) -> str:
        """Returns the temperature in a city."""
        asked.append(city)
        return "17 degrees Celsius"

    agent = agents.Agent(
        name="Forecaster",
        model=tool_user.model,
        tools=[get_temperature],
        output_type=Weather,
    )
    question = "What is the temperature in Lima?"

    async def run() -> object:
        async with openai.AsyncOpenAI(base_url=f"{tool_user.url}/v1") as client:
            # The SDK would take the model's organisation for the name of a provider.
            provider = agents.OpenAIProvider(openai_client=client)
            config = agents.RunConfig(model_provider=provider)
            if not stream:
                whole = await agents.Runner.run(
                    agent,
                    question,
                    run_config=config,
                    auto_previous_response_id=chained,
                )
                return whole.final_output
            streamed = agents.Runner.run_streamed(
                agent, question, run_config=config, auto_previous_response_id=chained
            )
            steps = [
                e.name
                async for e in streamed.stream_events()
                if e.type == "run_item_stream_event"
            ]
            assert steps == ["tool_called", "tool_output", "message_output_created"]
            return streamed.final_output

    assert asyncio.run(run()) == Weather(city="Lima", celsius=17)
    assert asked == ["Lima"]
