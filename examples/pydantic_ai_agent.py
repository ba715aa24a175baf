"""A streamed tool round trip in pydantic-ai. Run: python pydantic_ai_agent.py MODEL"""

import asyncio
import sys

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import strata
import strata.openai


def get_temperature(city: str) -> str:
    """Get the current temperature in a city."""
    print(f"[get_temperature: {city}]")
    return f"It is 23 degrees Celsius in {city}."


async def main(model: strata.Model) -> None:
    provider = OpenAIProvider(openai_client=strata.openai.async_client(model))
    agent = Agent(
        OpenAIChatModel(model.name, provider=provider),
        tools=[get_temperature],
        model_settings={"temperature": 0},
    )
    async with agent.run_stream("What is the temperature in Oslo?") as result:
        async for text in result.stream_text(delta=True):
            print(text, end="", flush=True)
    print()


if __name__ == "__main__":
    with strata.Model(sys.argv[1]) as model:
        asyncio.run(main(model))
