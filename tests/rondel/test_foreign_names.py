"""Names that programs bring from PraisonAI and Agent Framework. Each works, or says what to write in its place."""

import pytest

import rondel
from rondel import Agent, AgentFlow, AgentLoopMiddleware, AgentSession, InputError, Task, loop


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: loop(len, steps=[len], over=[1]), "both `step` and `steps`"),
        (lambda: loop(over=[1]), "nothing to run"),
        (lambda: rondel.Loop(steps=[], over=[1]), "nothing to run"),
        (lambda: rondel.repeat(None), "needs a step"),
        (lambda: AgentLoopMiddleware(len, max_iterations=0), "positive integer"),
    ],
)
def test_a_loop_that_makes_no_sense_is_refused(make, said):
    with pytest.raises(InputError, match=said) as refusal:
        make()
    assert isinstance(refusal.value, ValueError)


def test_patterns_can_be_imported_from_workflows():
    from rondel.workflows import Workflow, repeat

    assert (Workflow, repeat) == (AgentFlow, rondel.repeat)
    with pytest.raises(ImportError, match=r"use route\(\) or when"):
        from rondel.workflows import TaskRoutingConfig  # noqa: F401


def test_each_pattern_is_of_its_class():
    assert loop(len, over="rows", parallel=True) == rondel.Loop(step=len, over="rows", parallel=True)
    made = [
        loop(len, over="rows"),
        rondel.repeat(len),
        rondel.parallel([]),
        rondel.route({}),
        rondel.when("1", len),
    ]
    classes = [rondel.Loop, rondel.Repeat, rondel.Parallel, rondel.Route, rondel.If]
    assert [[kind for kind in classes if isinstance(each, kind)] for each in made] == [
        [kind] for kind in classes
    ]


def test_a_task_follows_its_configs(engine, tmp_path):
    tries = []
    failing = Task(
        "failing",
        handler=lambda ctx: tries.append(1),
        guardrails=lambda result: (False, "No."),
        execution=rondel.TaskExecutionConfig(max_retries=1, on_error="continue"),
    )
    saved = Task(
        "saved", handler=lambda ctx: "tea", output=rondel.TaskOutputConfig(file="t.txt", variable="drink")
    )
    result = AgentFlow([failing, saved]).start()
    assert (len(tries), result.variables["drink"], (tmp_path / "t.txt").read_text()) == (2, "tea", "tea")


def test_a_flow_has_the_status_of_each_step(engine):
    steps = [
        Task("a", handler=str),
        Task("b", handler=str, should_run=lambda ctx: False),
        Task("c", handler=len, max_retries=0),
    ]
    flow = AgentFlow(steps)
    assert not flow.step_statuses
    flow.start()
    assert flow.step_statuses == {"a": "completed", "b": "skipped", "c": "failed"}


def test_a_judge_verdict_is_an_output_type_and_a_default_agent_takes_prompts(engine, model):
    model.script({"answered": True})
    flow = AgentFlow(
        ["Is it tea?"], default_agent_config={"role": "taster", "output_type": rondel.JudgeVerdict}
    )
    assert flow.start().output == rondel.JudgeVerdict(answered=True)
    assert "taster" in model.requests[0].system


def test_a_session_has_no_id_at_a_provider():
    session = AgentSession()
    assert session.service_session_id is None
    with pytest.raises(InputError, match="Use a session"):
        session.service_session_id = "conv-1"
    with pytest.raises(InputError, match="Use a session"):
        AgentSession(service_session_id="conv-1")


def test_other_middleware_and_other_agents_are_refused_with_what_to_write(engine):
    class TheirAgent:
        def chat(self, text):
            return text

    with pytest.raises(InputError, match="return False from its `should_continue`"):
        Agent(middleware=[object()])
    with pytest.raises(InputError, match="in a function step"):
        AgentFlow([TheirAgent()]).start()
