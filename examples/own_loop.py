"""A loop that knows nothing of Rondel. Run it as: rondel exec -- python examples/own_loop.py TOPIC [MODEL]"""

import sys

import openai

topic, model = sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else "gpt-6-luna"
client = openai.OpenAI()


def ask(prompt: str) -> str:
    messages = [{"role": "user", "content": prompt}]
    reply = client.chat.completions.create(model=model, messages=messages, max_completion_tokens=400)
    return reply.choices[0].message.content


draft = ask(f"Write a short poem about {topic}.")
for _ in range(3):
    advice = ask(f"Give one piece of advice on this poem:\n\n{draft}")
    draft = ask(f"Rewrite the poem. {advice}\n\n{draft}")
print(draft)
