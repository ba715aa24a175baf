"""A streamed tool round trip in the OpenAI Agents SDK. Run: python openai_agents_agent.py MODEL"""

import asyncio
import sys

from agents import Agent, ModelSettings, OpenAIResponsesModel, RunConfig, Runner, function_tool

import strata
import strata.openai


@function_tool
def get_temperature(city: str) -> str:
    """Get the current temperature in a city."""
    print(f"[get_temperature: {city}]")
    return f"It is 23 degrees Celsius in {city}."


async def main(model: strata.Model) -> None:
    agent = Agent(
        name="Forecaster",
        model=OpenAIResponsesModel(model.name, strata.openai.async_client(model)),
        model_settings=ModelSettings(temperature=0),
        tools=[get_temperature],
    )
    private = RunConfig(tracing_disabled=True)  # traces would be sent to OpenAI
    run = Runner.run_streamed(agent, "What is the temperature in Oslo?", run_config=private)
    async for event in run.stream_events():
        if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
            print(event.data.delta, end="", flush=True)
    print()


if __name__ == "__main__":
    with strata.Model(sys.argv[1]) as model:
        asyncio.run(main(model))
