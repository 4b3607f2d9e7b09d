from langchain_openai import ChatOpenAI
from langgraph.graph import END, START, MessagesState, StateGraph

model = ChatOpenAI(model="gpt-4o-mini")


def revise(state):
    asked = ("user", f"Round {len(state['messages']) // 2}.")
    return {"messages": [asked, model.invoke([*state["messages"], asked])]}


graph = StateGraph(MessagesState).add_node(revise).add_edge(START, "revise")
graph.add_conditional_edges("revise", lambda state: END if len(state["messages"]) == 14 else "revise")
for message in graph.compile().invoke({"messages": []})["messages"][1::2]:
    print(message.content)
