"""A loop on the openai package, as someone wrote it before they had heard of Rondel."""

import asyncio
import sys

import openai

MODEL, ROUNDS = "gpt-4o-mini", 7


def plain(client, messages):
    return client.chat.completions.create(model=MODEL, messages=messages).choices[0].message.content


def streamed(client, messages):
    chunks = client.chat.completions.create(model=MODEL, messages=messages, stream=True)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def responses(client, messages):
    with client.responses.stream(model=MODEL, input=messages) as stream:
        return stream.get_final_response().output_text


def awaited(client, messages):
    async def ask():
        async with openai.AsyncOpenAI() as client:
            return await client.chat.completions.create(model=MODEL, messages=messages)

    return asyncio.run(ask()).choices[0].message.content


ask, client, messages = globals()[sys.argv[1]], openai.OpenAI(), []
for number in range(ROUNDS):
    messages.append({"role": "user", "content": f"Round {number}."})
    messages.append({"role": "assistant", "content": ask(client, messages)})
    print(messages[-1]["content"])
