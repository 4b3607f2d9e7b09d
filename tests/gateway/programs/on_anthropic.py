import anthropic

client, messages = anthropic.Anthropic(), []
for number in range(7):
    messages.append({"role": "user", "content": f"Round {number}."})
    with client.messages.stream(model="claude-sonnet-5-5", max_tokens=100, messages=messages) as stream:
        messages.append({"role": "assistant", "content": stream.get_final_text()})
    print(messages[-1]["content"])
