"""Programs as PraisonAI's users write them."""

import json
import re
import threading
import time
import warnings
from pathlib import Path

from differential import differences as kept
from differential.programs import program

from rondel.testing import Reply


def agent(api, who, **more):
    return api.Agent(name=who, instructions=f"You are «{who}».", llm="gpt-4o-mini", **more)


def ended(api, *steps, show=(), input="«task»", **flow):
    result = api.AgentFlow(steps=list(steps), **flow).start(input, **api.durably())
    output = result["output"] if result["status"] == "completed" else None
    return [result["status"], output, *(result["variables"].get(name) for name in show)]


def says(text):
    def say(ctx):
        return text

    return say


def fails(ctx):
    raise ValueError("broken")


def once(api, handler, **more):
    return api.Task(name=handler.__name__, handler=handler, max_retries=0, **more)


def about_the_item(request):
    return f"«agent on {re.findall('«item(.)»', request.prompt)[-1]}»"


def branches_taken(api, condition, *values):
    def taken(value):
        return ended(api, api.when(condition, [says("then")], [says("else")]), variables={"v": value})[1]

    return [taken(value) for value in values]


@program(replies={"critic": ["«critic1»", "«critic2»", "«critic3» DONE"]})
def a_writer_sees_its_own_draft_and_the_critique(api):
    refine = api.repeat(
        [agent(api, "writer"), agent(api, "critic")], until=lambda ctx: "DONE" in ctx.previous_result
    )
    return ended(api, refine, show=["writer_output", "repeat_iterations"])


@program
def one_agent_repeats_to_the_cap(api):
    return ended(api, api.repeat(agent(api, "writer"), max_iterations=3), show=["repeat_iterations"])


@program
def an_agent_and_a_function_repeat(api):
    def review(ctx):
        return api.StepResult(
            output=f"«note on {ctx.previous_result[1:-1]}»", variables={"ok": "2" in ctx.previous_result}
        )

    return ended(
        api, api.Repeat([agent(api, "writer"), review], until=lambda ctx: ctx.variables["ok"]), show=["ok"]
    )


@program
def an_agent_that_comes_twice_remembers(api):
    writer = agent(api, "writer")
    return ended(api, writer, api.when("{{input}}", [agent(api, "critic"), writer]))


@program
def an_agent_drafts_and_then_repeats(api):
    writer = agent(api, "writer")
    return ended(api, writer, api.repeat([agent(api, "critic"), writer], max_iterations=2))


@program
def repeats_are_nested(api):
    inner = api.repeat(agent(api, "writer"), max_iterations=2)
    return ended(api, api.repeat([inner, says("«again»")], max_iterations=2))


@program
def a_step_stops_the_flow(api):
    def halt(ctx):
        return api.StepResult(output="halted", stop_workflow=True)

    return ended(api, halt, agent(api, "never"))


@program
def a_function_counts_in_variables(api):
    def count(ctx):
        return api.StepResult(output="counted", variables={"n": ctx.variables["n"] + 1})

    loop = api.repeat(count, until=lambda ctx: ctx.variables["n"] == 4)
    return ended(api, loop, variables={"n": 0}, show=["n", "repeat_iterations", "count_output"])


@program
def when_compares_with_true(api):
    return branches_taken(api, "{{v}} == true", "true", "false", "")


@program
def when_takes_a_lone_value(api):
    return branches_taken(api, "{{v}}", "false", "False\n", "yes", " ", True, False, None)


@program
def when_overlooks_a_line_break(api):
    return branches_taken(api, "{{v}} == approved", "approved\n", "Approved") + branches_taken(
        api, "{{v}} != v1.2", " v1.2"
    )


@program
def when_compares_numbers(api):
    return branches_taken(api, "{{v}} < 9", "10", "8\n", "", None, "many") + branches_taken(
        api, "{{v}} == 5", "5.0", ""
    )


@program
def when_looks_inside_a_text(api):
    return branches_taken(api, "error in {{v}}", "An ERROR!", "fine") + branches_taken(
        api, "{{v}} contains salt and pepper", "Salt and pepper", "salt"
    )


@program
def when_reads_a_field_and_the_last_output(api):
    first = api.if_("{{review.score}} >= 8", [says("good")], [says("poor")])
    second = api.If("{{previous_output}} == good", [says("shipped")])
    return ended(api, first, second, variables={"review": {"score": 9}})


@program(differs=(kept.NUMBER_0,), results=(["then"], ["else"]))
def when_takes_a_zero(api):
    return branches_taken(api, "{{v}}", 0)


@program(replies={"sorter": ["This is about billing. «sorted»"]})
def an_agent_routes(api):
    routes = {"bill": [says("wrong")], "billing": [agent(api, "clerk")], "default": [says("other")]}
    return ended(api, agent(api, "sorter"), api.route(routes))


@program
def a_route_falls_to_its_default(api):
    return ended(api, says("disapproved"), api.Route({"approve": [says("yes")]}, default=[says("other")]))


@program(differs=(kept.ROUTE,), results=(["completed", "yes"], ["completed", "no"]))
def a_route_has_a_key_inside_another(api):
    return ended(api, says("not approve"), api.route({"approve": [says("yes")], "not approve": [says("no")]}))


@program(at_once=True, replies={"left": ["«l»"], "right": ["«r»"]}, differs=(kept.INPUT,))
def agents_work_in_parallel(api):
    return ended(
        api,
        says("«notes»"),
        api.parallel([agent(api, "left"), agent(api, "right")]),
        show=["parallel_outputs"],
    )


@program
def parallel_branches_set_variables(api):
    def setting(name):
        return lambda ctx: api.StepResult(output=name, variables={name: 1, "both": name})

    return ended(api, api.Parallel([setting("a"), setting("b")]), show=["a", "b", "both"])


@program
def every_parallel_branch_raises(api):
    return ended(api, api.parallel([once(api, fails), once(api, fails)]), agent(api, "never"))


@program(differs=(kept.PARTIAL,), results=(["failed", None, [None, "ok"]], ["completed", "ok", [None, "ok"]]))
def one_parallel_branch_raises(api):
    return ended(api, api.parallel([once(api, fails), says("ok")]), show=["parallel_outputs"])


@program(differs=(kept.RAISING,), results=("raised", ["failed", None]))
def a_parallel_step_fails_fast(api):
    try:
        return ended(api, api.parallel([once(api, fails), says("ok")], on_failure="fail_fast"))
    except Exception:
        return "raised"


@program
def parallel_has_a_limit(api):
    alone = threading.Lock()

    def work(ctx):
        if not alone.acquire(blocking=False):
            return "overlapped"
        time.sleep(0.2)
        alone.release()
        return "alone"

    return ended(api, api.parallel([work] * 3, max_workers=1))


@program
def a_loop_reads_fields_and_the_input(api):
    def greet(ctx):
        return f"{ctx.variables['input']} {ctx.variables['row.name']} {ctx.variables['loop_index']}"

    loop = api.loop(greet, over="rows", var_name="row", output_variable="greetings")
    return ended(
        api,
        loop,
        says("end"),
        variables={"rows": [{"name": "a"}, {"name": "b"}]},
        show=["greetings", "input"],
    )


@program
def a_parallel_loop_sets_variables(api):
    def note(ctx):
        item = ctx.variables["item"]
        time.sleep(0.3 if item == "c" else 0)
        return api.StepResult(output=item, variables={f"saw_{item}": True, "last": item})

    loop = api.Loop(note, over="letters", parallel=True, max_workers=3)
    return ended(
        api,
        loop,
        says("end"),
        variables={"letters": list("acb")},
        show=["saw_a", "saw_c", "last", "loop_outputs"],
    )


@program
def a_loop_adds_up(api):
    def add(ctx):
        return api.StepResult(
            output="added", variables={"total": ctx.variables["total"] + ctx.variables["item"]}
        )

    return ended(
        api,
        api.loop(add, over="prices"),
        says("end"),
        variables={"prices": [1, 2, 3], "total": 0},
        show=["total"],
    )


@program(replies={"lister": ["Here you are: ['tea', \"it's coffee\"]"]})
def a_loop_goes_over_a_python_list_in_a_reply(api):
    loop = api.loop(lambda ctx: ctx.variables["item"].upper(), over="lister_output")
    return ended(api, agent(api, "lister"), loop, says("end"), show=["loop_outputs"])


@program
def a_loop_goes_over_json_in_a_text(api):
    loop = api.loop(lambda ctx: ctx.variables["item.n"], over="text")
    return ended(
        api, loop, says("end"), variables={"text": 'Sure:\n```json\n[{"n": "a"}]\n```'}, show=["loop_outputs"]
    )


@program(differs=(kept.NO_LIST,), results=(["completed", "end"], ["failed", None]))
def a_loop_goes_over_prose(api):
    return ended(api, api.loop(says("x"), over="text"), says("end"), variables={"text": "Sorry, I cannot."})


@program(replies={"model": about_the_item}, differs=(kept.INPUT,))
def a_task_goes_over_a_csv(api):
    Path("rows.csv").write_text("Product Name,price\n«item1»,3\n«item2»,4\n")
    task = api.Task(name="describe", action="Describe {{item.Product Name}}.")
    return ended(
        api, api.loop(task, from_csv="rows.csv"), says("end"), show=["loop_outputs"], llm="gpt-4o-mini"
    )


@program
def several_steps_go_over_a_file(api):
    Path("lines.txt").write_text("a\n\n b \n")
    steps = [lambda ctx: ctx.variables["item"], lambda ctx: ctx.previous_result * 2]
    return ended(api, api.loop(steps=steps, from_file="lines.txt"), says("end"), show=["loop_outputs"])


@program(replies={"agent": about_the_item}, differs=(kept.INPUT, kept.ITEMS_APART))
def an_agent_goes_over_items(api):
    task = api.Task(name="describe", description="Describe {{item}}.", agent=agent(api, "agent"))
    rows = {"rows": ["«item1»", "«item2»", "«item3»"]}
    return ended(api, api.loop(task, over="rows"), says("end"), variables=rows, show=["loop_outputs"])


@program(differs=(kept.LISTS,), results=(["completed", "a\nb"], ["completed", ["a", "b"]]))
def a_flow_ends_with_a_loop(api):
    return ended(
        api, api.loop(lambda ctx: ctx.variables["item"], over="rows"), variables={"rows": ["a", "b"]}
    )


@program(differs=(kept.ONE_CONVERSATION,))
def two_agents_discuss(api):
    talk = api.Discussion([agent(api, "pro"), agent(api, "con")], rounds=2, name="debate")
    return ended(api, talk, show=["pro_output", "con_output"])


@program(differs=(kept.ONE_CONVERSATION,))
def a_discussion_ends_on_what_a_speaker_said(api):
    speakers = [agent(api, "pro"), agent(api, "con")]
    return ended(
        api, api.Discussion(speakers, rounds=5, until=lambda ctx: ctx.variables.get("con_output") == "«con2»")
    )


@program(differs=(kept.ONE_CONVERSATION,))
def a_function_picks_each_speaker(api):
    pro, con = agent(api, "pro"), agent(api, "con")
    return ended(
        api, api.Discussion([pro, con], rounds=2, select=lambda turn, ctx: con if turn % 2 == 0 else pro)
    )


@program
def a_function_is_a_speaker(api):
    def checker(ctx):
        return f"«checked {ctx.previous_result[1:-1]}»"

    talk = api.Discussion(
        [agent(api, "writer"), checker], rounds=3, until=lambda ctx: "checked writer2" in ctx.previous_result
    )
    return ended(api, talk, show=["checker_output"])


@program(
    differs=(kept.LISTS,),
    results=(["completed", "x", "say: x"], ["completed", "x", [{"party": 0, "name": "say", "text": "x"}]]),
)
def a_discussion_leaves_a_transcript(api):
    return ended(api, api.Discussion([says("x")], rounds=1), show=["discussion_transcript"])


@program
def strings_are_steps(api):
    return ended(
        api,
        "Summarise {{input}} for {{who}}.",
        "Shorten {{previous_output}} of {{input}}.",
        variables={"who": "«reader»"},
        llm="gpt-4o-mini",
        show=["step_1_output"],
    )


@program
def a_task_has_a_description(api):
    with warnings.catch_warnings(action="ignore"):
        task = api.Task(
            description="«write» about {{input}}",
            expected_output="«never sent»",
            agent=agent(api, "writer"),
            name="draft",
            output_variable="text",
        )
    return ended(api, task, show=["text"])


@program
def a_task_has_routing_and_loop_over(api):
    with warnings.catch_warnings(action="ignore"):
        first = api.Task(name="first", handler=says("yes"), routing={"yes": ["third"]}, loop_over="rows")
    return ended(api, first, api.Task(name="second", handler=says("second")), variables={"rows": [1, 2]})


@program
def a_task_is_skipped(api):
    skipped = api.Task(name="skipped", action="«never»", should_run=lambda ctx: ctx.variables["wanted"])
    kept_on = api.Task(
        name="kept", handler=lambda ctx: f"after {ctx.previous_result}", should_run=lambda ctx: True
    )
    return ended(api, says("first"), skipped, kept_on, variables={"wanted": False})


@program
def a_task_fails_and_the_flow_goes_on(api):
    return ended(api, once(api, fails, on_error="continue"), says("later"), show=["say_output"])


@program
def a_task_fails_and_stops_the_flow(api):
    return ended(api, once(api, fails), says("later"), show=["say_output"])


@program
def a_task_is_retried(api):
    attempts = []

    def flaky(ctx):
        attempts.append(1)
        return str(1 / (len(attempts) - 1))

    return ended(api, api.Task(name="flaky", handler=flaky, max_retries=1))


@program
def a_guardrail_sends_a_draft_back(api):
    def check(result):
        return result.output == "«writer2»", "«advice»"

    return ended(
        api, api.Task(name="draft", description="{{input}}", agent=agent(api, "writer"), guardrails=check)
    )


@program(replies={"model": [Reply(tool_calls=[("stock", {"product": "tea"})]), "«answer»"]})
def a_task_has_tools(api):
    def stock(product: str) -> str:
        """How much of a product is left."""
        return f"«12 of {product}»"

    return ended(api, api.Task(name="ask", action="{{input}}", tools=[stock]), llm="gpt-4o-mini")


@program
def hooks_watch_the_flow(api):
    seen = []
    hooks = api.WorkflowHooksConfig(
        on_workflow_start=lambda flow, text: seen.append(["start", flow.name, text]),
        on_step_start=lambda name, ctx: seen.append(["step", name, ctx.previous_result]),
        on_step_complete=lambda name, result: seen.append(["done", name, result.output, result.skipped]),
        on_workflow_complete=lambda flow, result: seen.append(["end", result["status"]]),
    )
    skipped = api.Task(name="skipped", handler=fails, should_run=lambda ctx: False)
    ended(api, says("a"), skipped, api.repeat(says("b"), max_iterations=2), name="watched", hooks=hooks)
    return seen


@program
def a_hook_hears_of_an_error(api):
    seen = []
    hooks = api.WorkflowHooksConfig(
        on_step_error=lambda name, error: seen.append([name, "broken" in str(error)])
    )
    return [ended(api, once(api, fails), hooks=hooks), seen]


@program
def a_flow_has_other_names_and_a_status(api):
    flow = api.Workflow(
        name="w", description="A flow.", output="silent", steps=[api.Agent(instructions="«plain»")]
    )
    before = flow.status
    result = flow.run("«task»", llm="gpt-4.1", verbose=False, **api.durably())
    return [before, flow.status, json.loads(json.dumps(result))["output"], api.Pipeline is api.AgentFlow]


@program
async def a_flow_is_awaited(api):
    result = await api.Pipeline(steps=[agent(api, "writer")]).arun("«task»", **api.durably())
    return [result["output"], [[step["step"], step["output"], step["status"]] for step in result["steps"]]]


@program(differs=(kept.TYPES,), results=(["completed", "7"], ["completed", 7]))
def a_function_gives_a_number(api):
    return ended(api, says(7))


@program(differs=(kept.MUTATION,), results=(["completed", "x", None], ["completed", "x", 1]))
def a_function_changes_its_variables(api):
    return ended(api, lambda ctx: ctx.variables.update(n=1) or "x", show=["n"])


@program
def an_agent_chats(api):
    helper = agent(api, "helper")
    return [helper.chat("«first»", **api.durably()), helper.chat("«second»", **api.durably())]


@program(differs=(kept.START,), results=([True, "«helper1»"], [False, "«helper1»"]))
def an_agent_is_started(api):
    answer = agent(api, "helper").start("«task»", **api.durably())
    return [isinstance(answer, str), str(answer)]
