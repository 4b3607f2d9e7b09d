from pydantic_ai import Agent

agent, history = Agent("openai:gpt-4o-mini", instructions="Be brief."), []
for number in range(7):
    result = agent.run_sync(f"Round {number}.", message_history=history)
    history = result.all_messages()
    print(result.output)
