"""An agent on the OpenAI Agents SDK that makes 100 calls, all but the last for a tool."""

from agents import Agent, Runner, function_tool

import rondel


@function_tool
def square(number: int) -> int:
    """Square a number."""
    return number * number


@rondel.durable(verbose=False)
async def job():
    return (
        await Runner.run(Agent(name="adder", model="gpt-4o-mini", tools=[square]), "Add.", max_turns=100)
    ).final_output


if __name__ == "__main__":
    import sys

    print(job.start(run_id=sys.argv[1]).output)
