"""Unchanged code on each library: three calls, in a step and in a durable function, made in each of four ways.

Each run has a twin whose budget allows two calls. Started again, the script goes on with the run that was cut.
"""

import asyncio
import sys

import rondel

MODEL = "gpt-4o-mini"


def on_openai():
    import openai

    def asked(prompt):
        return {"model": MODEL, "messages": [{"role": "user", "content": prompt}]}

    def plain(prompt):
        return openai.OpenAI().chat.completions.create(**asked(prompt)).choices[0].message.content

    def streamed(prompt):
        with openai.OpenAI().responses.stream(model=MODEL, input=prompt) as stream:
            return stream.get_final_response().output_text

    async def awaited(prompt):
        return (await openai.AsyncOpenAI().responses.create(model=MODEL, input=prompt)).output_text

    async def awaited_streamed(prompt):
        chunks = await openai.AsyncOpenAI().chat.completions.create(**asked(prompt), stream=True)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

    return locals()


def on_anthropic():
    import anthropic

    def asked(prompt):
        return {
            "model": "claude-sonnet-5-5",
            "max_tokens": 50,
            "messages": [{"role": "user", "content": prompt}],
        }

    def plain(prompt):
        return anthropic.Anthropic().messages.create(**asked(prompt)).content[0].text

    def streamed(prompt):
        with anthropic.Anthropic().messages.stream(**asked(prompt)) as stream:
            return stream.get_final_text()

    async def awaited(prompt):
        return (await anthropic.AsyncAnthropic().messages.create(**asked(prompt))).content[0].text

    async def awaited_streamed(prompt):
        async with anthropic.AsyncAnthropic().messages.stream(**asked(prompt)) as stream:
            return await stream.get_final_text()

    return locals()


def on_pydantic_ai():
    from pydantic_ai import Agent

    agent = Agent(f"openai:{MODEL}")

    def plain(prompt):
        return agent.run_sync(prompt).output

    def streamed(prompt):
        return agent.run_stream_sync(prompt).get_output()

    async def awaited(prompt):
        return (await agent.run(prompt)).output

    async def awaited_streamed(prompt):
        async with agent.run_stream(prompt) as stream:
            return await stream.get_output()

    return locals()


def on_agents():
    from agents import Agent, Runner

    agent = Agent(name="writer", model=MODEL)

    def plain(prompt):
        return Runner.run_sync(agent, prompt).final_output

    def streamed(prompt):
        return asyncio.run(awaited_streamed(prompt))

    async def awaited(prompt):
        return (await Runner.run(agent, prompt)).final_output

    async def awaited_streamed(prompt):
        result = Runner.run_streamed(agent, prompt)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return locals()


def on_langgraph():
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph

    model = ChatOpenAI(model=MODEL)

    def graph_of(node):
        return StateGraph(MessagesState).add_node("ask", node).add_edge(START, "ask").compile()

    def ask(state):
        return {"messages": [model.invoke(state["messages"])]}

    async def ask_awaited(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    def plain(prompt):
        return graph_of(ask).invoke({"messages": [prompt]})["messages"][-1].content

    def streamed(prompt):
        return "".join(
            each.content for each, _ in graph_of(ask).stream({"messages": [prompt]}, stream_mode="messages")
        )

    async def awaited(prompt):
        return (await graph_of(ask_awaited).ainvoke({"messages": [prompt]}))["messages"][-1].content

    async def awaited_streamed(prompt):
        pieces = graph_of(ask_awaited).astream({"messages": [prompt]}, stream_mode="messages")
        return "".join([each.content async for each, _ in pieces])

    return locals()


def run(ways, way, place, run_id, calls):
    ask, prompts = ways[way], [f"{run_id} {number}" for number in range(3)]

    def job(*_):
        return [ask(prompt) for prompt in prompts]

    async def job_awaited(*_):
        return [await ask(prompt) for prompt in prompts]

    body, budget = job_awaited if "awaited" in way else job, {"calls": calls}
    if place == "step":
        return rondel.AgentFlow([body], budget=budget, verbose=False).start(run_id=run_id)
    return rondel.durable(budget=budget, verbose=False)(body).start(run_id=run_id)


if __name__ == "__main__":
    ways = globals()[f"on_{sys.argv[1]}"]()
    for place in ("step", "durable"):
        for way in ("plain", "streamed", "awaited", "awaited_streamed"):
            run(ways, way, place, f"{place}-{way}", 10)
            run(ways, way, place, f"{place}-{way}-capped", 2)
