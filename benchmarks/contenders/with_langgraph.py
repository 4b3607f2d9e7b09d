"""LangGraph with SQLite checkpoints, each written before the next step begins."""

from __future__ import annotations

import operator
import uuid
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated, TypedDict

from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph

from benchmarks.contenders import Model, debate, improve, sqlite_bytes


class State(TypedDict):
    left: int
    draft: str
    replies: Annotated[list[str], operator.add]


class Contender:
    async def set_up(self, stack: AsyncExitStack, url: str, folder: Path) -> None:
        self._file, model = folder / "checkpoints.db", Model(url)
        saver = await stack.enter_async_context(AsyncSqliteSaver.from_conn_string(str(self._file)))

        async def revise(state: State) -> dict[str, object]:
            return {"left": state["left"] - 1, "draft": await model.ask(improve(state["draft"]))}

        async def speak(state: State) -> dict[str, object]:
            return {"left": state["left"] - 1, "replies": [await model.ask(debate(state["replies"]))]}

        async def again(state: State) -> str:
            return "turn" if state["left"] and not state["draft"].endswith("DONE") else END

        self._graphs = {}
        for name, node in (("chain", revise), ("conversation", speak)):
            graph = (
                StateGraph(State)
                .add_node("turn", node)
                .add_edge(START, "turn")
                .add_conditional_edges("turn", again)
            )
            self._graphs[name] = graph.compile(checkpointer=saver)

    async def chain(self, turns: int) -> None:
        await self._run("chain", turns)

    async def conversation(self, turns: int) -> None:
        await self._run("conversation", turns)

    async def stored_bytes(self) -> int:
        return sqlite_bytes(self._file)

    async def _run(self, name: str, turns: int) -> None:
        config = {"configurable": {"thread_id": uuid.uuid4().hex}, "recursion_limit": turns + 10}
        await self._graphs[name].ainvoke(
            {"left": turns, "draft": "", "replies": []}, config, durability="sync"
        )
