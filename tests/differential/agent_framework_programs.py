"""Programs as Agent Framework's users write them."""

import json

from differential import differences as kept
from differential.programs import program
from pydantic import BaseModel

from rondel.testing import Reply

MORE = {"answered": False, "reasoning": "«advice»"}
ENOUGH = {"answered": True, "reasoning": "Fine."}
COUNT = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}


class City(BaseModel):
    name: str


def agent(api, *middleware, **more):
    return api.Agent(
        client=api.client(), instructions="You are «agent».", middleware=list(middleware), **more
    )


def until_round(number):
    return lambda *, iteration, **kwargs: iteration < number


def plain_loop(api, again, **more):
    """Sends only its own next message."""
    more.setdefault("next_message", lambda *, iteration, **kwargs: f"«next{iteration}»")
    return api.AgentLoopMiddleware(again, inject_progress=False, **more)


def replies(response):
    return [message.text for message in response.messages if message.role == "assistant" and message.text]


async def answer(api, agent, given="«task»", **more):
    return await agent.run(given, **more, **api.durably())


async def in_a_session(api, agent, given="«task»"):
    return replies(await answer(api, agent, given, session=agent.create_session()))


def calling(name, **arguments):
    return Reply(tool_calls=[(name, arguments)])


def todo_call(name, ours, theirs):
    """The todo tools take other arguments in each package, which a model reads from their schemas."""

    def reply(request):
        (schema,) = [
            tool["function"]["parameters"]
            for tool in request.body["tools"]
            if tool["function"]["name"] == name
        ]
        return calling(name, **(ours if ours.keys() <= schema["properties"].keys() else theirs))

    return reply


ADD = todo_call("todos_add", {"titles": ["Read"]}, {"todos": [{"title": "Read"}]})
COMPLETE = todo_call("todos_complete", {"ids": [1]}, {"items": [{"id": 1, "reason": "Done."}]})


@program
async def an_agent_answers_once(api):
    async with agent(api) as helper:
        response = await answer(api, helper)
    return [response.text, str(response)]


@program
async def a_session_keeps_the_conversation(api):
    helper, session = agent(api), api.AgentSession()
    return [
        (await answer(api, helper, text, session=session)).text for text in ("«first»", "«second»", "«third»")
    ]


@program
async def a_session_is_saved_and_loaded(api):
    helper = agent(api)
    session = helper.create_session()
    await answer(api, helper, "«first»", session=session)
    session.state["user"] = "a"
    loaded = api.AgentSession.from_dict(json.loads(json.dumps(session.to_dict())))
    return [(await answer(api, helper, "«second»", session=loaded)).text, loaded.state["user"]]


@program
async def messages_keep_their_roles(api):
    given = [
        api.Message("system", ["«rule»"]),
        api.Message("user", contents=["«question»"]),
        api.Message(role="assistant", contents=["«earlier»"]),
        api.Message("user", ["«task»"]),
    ]
    return (await answer(api, agent(api), given)).text


@program
async def messages_with_roles_start_a_loop_and_stay_in_the_session(api):
    helper, session = agent(api, plain_loop(api, until_round(2))), api.AgentSession()
    given = [api.Message("user", ["«question»"]), api.Message("assistant", ["«earlier»"]), "«task»"]
    first = await answer(api, helper, given, session=session)
    return [replies(first), replies(await answer(api, helper, "«more»", session=session))]


@program
async def a_loop_runs_while_its_predicate_holds(api):
    return await in_a_session(api, agent(api, plain_loop(api, until_round(3))))


@program
async def a_loop_stops_at_its_cap(api):
    return await in_a_session(api, agent(api, plain_loop(api, lambda **kwargs: True, max_iterations=4)))


@program(replies={"agent": ["«a»", "«b» DONE"]})
async def an_async_predicate_reads_the_last_result(api):
    async def unfinished(*, last_result, **kwargs):
        return "DONE" not in last_result.text

    return await in_a_session(api, agent(api, plain_loop(api, unfinished)))


@program
async def feedback_goes_to_the_next_message(api):
    def again(*, iteration, **kwargs):
        return iteration < 3, f"«advice{iteration}»"

    return await in_a_session(
        api, agent(api, plain_loop(api, again, next_message=lambda *, feedback, **kwargs: feedback))
    )


@program(differs=(kept.FEEDBACK,))
async def feedback_has_no_next_message(api):
    loop = api.AgentLoopMiddleware(
        lambda *, iteration, **kwargs: (iteration < 2, "«feedback»"), inject_progress=False
    )
    return await in_a_session(api, agent(api, loop))


@program
async def no_next_message_repeats_the_input(api):
    return await in_a_session(
        api, agent(api, plain_loop(api, until_round(2), next_message=lambda **kwargs: None))
    )


@program(differs=(kept.NO_ECHO,))
async def a_loop_has_every_default(api):
    return await in_a_session(api, agent(api, api.AgentLoopMiddleware(until_round(2))))


@program(differs=(kept.HISTORY,))
async def a_loop_has_no_session(api):
    return replies(await answer(api, agent(api, api.AgentLoopMiddleware(until_round(3)))))


@program
async def progress_is_recorded(api):
    loop = api.AgentLoopMiddleware(
        until_round(3), record_feedback=lambda *, iteration, **kwargs: f"«did{iteration}»"
    )
    return await in_a_session(api, agent(api, loop))


@program
async def each_iteration_starts_afresh(api):
    return await in_a_session(api, agent(api, api.AgentLoopMiddleware(until_round(3), fresh_context=True)))


@program
async def only_the_final_reply_is_returned(api):
    helper = agent(api, plain_loop(api, until_round(3), return_final_only=True))
    return (await answer(api, helper, session=helper.create_session())).text


@program(differs=(kept.TEXT,), results=("«agent1»«next1»«agent2»", "«agent1»\n«agent2»"))
async def a_loops_text_is_read(api):
    helper = agent(api, plain_loop(api, until_round(2)))
    return (await answer(api, helper, session=helper.create_session())).text


@program
async def a_loop_has_additional_instructions(api):
    loop = api.AgentLoopMiddleware(until_round(2), fresh_context=True, additional_instructions="«also»")
    return replies(await answer(api, agent(api, loop)))


@program
async def a_predicate_counts_in_the_sessions_state(api):
    def again(*, session, **kwargs):
        session.state["rounds"] += 1
        session.state.setdefault("log", []).append(session.state["rounds"])
        return session.state["rounds"] < 14

    session = api.AgentSession()
    session.state["rounds"] = 10
    await answer(api, agent(api, plain_loop(api, again)), session=session)
    return [session.state["rounds"], session.state["log"]]


@program
async def a_fresh_context_resets_the_state(api):
    def again(*, session, iteration, **kwargs):
        session.state["rounds"] = session.state.get("rounds", 0) + 1
        return iteration < 3

    session = api.AgentSession()
    await answer(api, agent(api, plain_loop(api, again, fresh_context=True)), session=session)
    return session.state["rounds"]


@program(replies={"agent": [Reply("«a»", usage=COUNT)]})
async def usage_is_added_up(api):
    def again(*, last_result, iteration, **kwargs):
        return last_result.usage_details["total_token_count"] == 110 and iteration < 3

    helper = agent(api, plain_loop(api, again))
    usage = (await answer(api, helper, session=helper.create_session())).usage_details
    return [usage[f"{kind}_token_count"] for kind in ("input", "output", "total")]


@program(replies={"judge": [MORE, ENOUGH]}, differs=(kept.JUDGE_FORM,))
async def a_judge_and_the_agent_are_told_the_criteria(api):
    loop = api.AgentLoopMiddleware.with_judge(
        api.client("gpt-4.1"), criteria=["«criterion»"], fresh_context=True
    )
    return replies(await answer(api, agent(api, loop)))


@program(replies={"judge": [ENOUGH]}, differs=(kept.JUDGE_FORM,))
async def a_judges_instructions_hold_the_criteria(api):
    instructions = "Be «fair».{{criteria}}"
    loop = api.AgentLoopMiddleware.with_judge(
        api.client(), criteria=["«criterion»"], instructions=instructions
    )
    given = [api.Message("user", ["«question»"]), api.Message("assistant", ["«earlier»"]), "«task»"]
    return replies(await answer(api, agent(api, loop), given))


@program(replies={"judge": [MORE]}, differs=(kept.JUDGE_FORM, kept.NO_ECHO, kept.LAST_CHECK))
async def a_judge_is_never_content(api):
    return await in_a_session(
        api, agent(api, api.AgentLoopMiddleware.with_judge(api.client(), max_iterations=2))
    )


@program(replies={"agent": [{"name": "Oslo"}]})
async def a_run_has_a_response_format(api):
    response = await answer(api, agent(api), options={"response_format": City, "seed": 7})
    return [response.value.name, json.loads(response.text)]


@program(replies={"agent": [{"name": "Oslo"}, {"name": "Rome"}]})
async def default_options_hold_in_a_loop(api):
    loop = plain_loop(api, lambda *, last_result, **kwargs: last_result.value.name != "Rome")
    helper = agent(api, loop, default_options={"response_format": City, "max_tokens": 50, "top_p": 0.5})
    return (
        await answer(api, helper, session=helper.create_session(), options={"model": "gpt-4.1"})
    ).value.name


@program
async def a_stream_has_a_final_response(api):
    helper = agent(api, plain_loop(api, until_round(2)))
    stream = helper.run("«task»", stream=True, session=helper.create_session(), **api.durably())
    text = "".join([update.text async for update in stream])
    return [text, (await stream.get_final_response()).text]


@program(replies={"agent": [*(calling("read_page", page=page) for page in range(12)), "«answer»"]})
async def twelve_tool_rounds_are_allowed(api):
    def read_page(page: int) -> str:
        """Read a page."""
        return f"«page{page}»"

    return (await answer(api, agent(api), tools=[read_page])).text


@program(replies={"agent": [calling("broken"), "«sorry»"]}, differs=(kept.TOOL_ERROR,))
async def a_tool_raises(api):
    def broken() -> str:
        """It never works."""
        raise ValueError("«secret»")

    return (await answer(api, agent(api, tools=[broken]))).text


def paying_agent(api):
    @api.tool(approval_mode="always_require")
    def pay(amount: int) -> str:
        """Pay an amount."""
        return f"«paid {amount}»"

    return agent(api, tools=[pay])


@program(replies={"agent": [calling("pay", amount=5), "«thanks»"]})
async def an_approval_comes_in_a_message(api):
    helper = paying_agent(api)
    session = helper.create_session()
    response = await answer(api, helper, session=session)
    if response.user_input_requests:  # After a crash the run may be past its question.
        (request,) = response.user_input_requests
        assert (request.function_call.name, request.function_call.parse_arguments()) == ("pay", {"amount": 5})
        approval = api.Message("user", contents=[request.to_function_approval_response(True)])
        response = await helper.run(approval, session=session)
    return response.text


@program(replies={"agent": [calling("pay", amount=5), "«pity»"]})
async def a_rejection_comes_with_the_whole_conversation(api):
    helper = paying_agent(api)
    response = await answer(api, helper)
    for request in response.user_input_requests:
        rejection = api.Message("user", [request.to_function_approval_response(False)])
        response = await helper.run(["«task»", api.Message("assistant", [request]), rejection])
    return response.text


@program(replies={"agent": [ADD, "«half»", COMPLETE, "«whole»"]})
async def a_loop_goes_on_while_todos_remain(api):
    todos = api.TodoProvider()
    loop = plain_loop(api, api.todos_remaining(), next_message=api.todos_remaining_message)
    helper = agent(api, loop, context_providers=[todos])
    session = helper.create_session()
    response = await answer(api, helper, session=session)
    items = await todos.store.load_items(session, source_id=todos.source_id)
    return [replies(response), [[item.title, item.is_complete] for item in items]]


def harness(api, **more):
    return api.create_harness_agent(
        api.client(),
        agent_instructions="You are «agent».",
        disable_web_search=True,
        disable_file_memory=True,
        **more,
    )


@program(replies={"agent": [ADD, "«plan»", "«half»", COMPLETE, "«whole»"]}, differs=(kept.NO_ECHO,))
async def a_harness_loops_only_in_one_mode(api):
    helper = harness(
        api,
        loop_should_continue=api.todos_remaining(looping_modes=["execute"]),
        loop_next_message=api.todos_remaining_message,
        max_context_window_tokens=128_000,
        max_output_tokens=1000,
    )
    session = helper.create_session()
    api.set_agent_mode(session, "plan")
    planned = await answer(api, helper, session=session)
    api.set_agent_mode(session, "execute")
    return [
        replies(planned),
        replies(await answer(api, helper, "«go»", session=session)),
        api.get_agent_mode(session),
    ]


@program(replies={"agent": [calling("pay", amount=5), "«thanks»"]})
async def a_harness_approves_by_a_rule(api):
    @api.tool(approval_mode="always_require")
    def pay(amount: int) -> str:
        """Pay an amount."""
        return "«paid»"

    helper = harness(api, tools=[pay], auto_approval_rules=[lambda call: call.name == "pay"])
    return await in_a_session(api, helper)
