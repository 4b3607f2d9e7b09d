"""The branch of a flow with `repo`: opening it, and committing to it."""

from __future__ import annotations

from dataclasses import replace

from rondel_core.address import Address
from rondel_core.messages.refs import Ref
from rondel_core.messages.skeleton import ROOT, Node
from rondel_core.messages.tasks import Stage, StageTask, Workbench
from rondel_workflows.interpreter.effects import Effects
from rondel_workflows.interpreter.place import Place
from rondel_workflows.interpreter.state import Variables


def for_this_run(place: Place) -> Place:
    """A place for a stage that every run must do for itself, such as moving its own branch.

    A fork never reuses the stage, and running it does not stop the fork from reusing later steps. No deadline
    applies.
    """
    return replace(place.in_branch(Variables(diverged=True)), deadline=None)


async def run_flow_stage(
    effects: Effects, node: Node, place: Place, stage: Stage, part: str = "", **given: Ref
) -> dict[str, Ref]:
    fields = effects.step_fields(
        node, replace(place, deadline=None), node.reads if stage == "start" else [], part or stage
    )
    if bench := place.workbench:
        given = {"checkout": bench.checkout, "parent": bench.commit, "files": bench.files} | given
    task = StageTask(**fields, stage=stage, given=given)
    task.node = node.index if node.kind == "for_each" else ROOT
    return (await effects.run(task, place, f"repo ({stage})")).variables


async def open_branch(effects: Effects, root: Node, place: Place) -> Workbench:
    found = await run_flow_stage(effects, root, place, "start")
    bench = Workbench(ROOT, Address(), Address(), 0, 0, found["checkout"], found["commit"])
    await run_flow_stage(effects, root, replace(for_this_run(place), workbench=bench), "open")
    return bench


def is_on_the_branch(place: Place) -> bool:
    """Whether work that ends here is final. Inside a loop it is not, since the loop may still drop it."""
    return bool(place.workbench and place.workbench.node == ROOT and not place.path.is_in_loop)


async def commit_the_rest(effects: Effects, node: Node, place: Place) -> Ref:
    """Commit the edits that are in no commit yet, and give the commit. Inside a loop, the branch does not move."""
    bench = place.workbench
    assert bench is not None
    if bench.files is None:
        return bench.commit
    commit = (await run_flow_stage(effects, node, place, "rest"))["commit"]
    if is_on_the_branch(place):
        if commit:
            await run_flow_stage(effects, node, for_this_run(place), "publish", commit=commit)
        bench.commit, bench.files = commit or bench.commit, None
    return commit or bench.commit
