"""A streamed tool round trip in LangGraph. Run: python langgraph_agent.py MODEL"""

import asyncio
import sys

from langchain_core.messages import AIMessageChunk, BaseMessage, HumanMessage
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import strata
import strata.openai


def get_temperature(city: str) -> str:
    """Get the current temperature in a city."""
    print(f"[get_temperature: {city}]")
    return f"It is 23 degrees Celsius in {city}."


async def main(model: strata.Model) -> None:
    client, async_client = strata.openai.client(model), strata.openai.async_client(model)
    chat = ChatOpenAI(
        model=model.name,
        temperature=0,
        root_client=client,
        client=client.chat.completions,
        root_async_client=async_client,
        async_client=async_client.chat.completions,
    ).bind_tools([get_temperature])

    async def reply(state: MessagesState) -> dict[str, BaseMessage]:
        return {"messages": await chat.ainvoke(state["messages"])}

    graph = StateGraph(MessagesState)
    graph.add_node("reply", reply).add_node("tools", ToolNode([get_temperature]))
    graph.add_edge(START, "reply").add_conditional_edges("reply", tools_condition).add_edge("tools", "reply")

    question = MessagesState(messages=[HumanMessage("What is the temperature in Oslo?")])
    async for message, _ in graph.compile().astream(question, stream_mode="messages"):
        if isinstance(message, AIMessageChunk):
            print(message.text, end="", flush=True)
    print()


if __name__ == "__main__":
    with strata.Model(sys.argv[1]) as model:
        asyncio.run(main(model))
