"""Whatever is done to a family of runs, the ledger matches the endpoint's log and no budget is passed."""

import random
import sys
import threading
from collections import Counter
from decimal import Decimal
from pathlib import Path

import pytest

import rondel
from rondel.testing import Reply
from support import flow, sized

ASKING = Path(__file__).parent / "programs" / "asking.py"
LOOP = {"id": "loop", "repeat": {"times": 3, "steps": [{"prompt": "Turn {{ iteration }}"}]}}
PROGRAM = {"id": "own", "shell": f"{sys.executable} {ASKING} a b a", "metered": True, "as_text": True}
PARENT = {"id": "parent", "call": "start_a_child_and_fork_it"}
LAST = {"id": "last", "prompt": "Last"}
SHAPES = [[LOOP, LAST], [PROGRAM, LOOP], [LOOP, PARENT, LAST], [LOOP, PROGRAM]]
BUDGETS = [{}, {}, {"max_calls": 2}, {"max_calls": 5}, {"max_usd": 0.0002}]


@rondel.function
def start_a_child_and_fork_it():
    with rondel.Client() as client:
        child = client.run(flow(LOOP))
        assert child.error is None
        forked = client.get(child.id).fork(max_iterations=4).result()
        assert forked.error is None
        return forked.output


def price_of(number):
    """Each reply has as many tokens as its request's number, so a ledger row tells which request it is for."""
    return (10 * Decimal("0.15") + number * Decimal("0.6")) / 10**6


class World:
    def __init__(self, seed, client, cli, model):
        self.pick, self.client, self.cli, self.model = random.Random(seed), client, cli, model
        self.budgets, self.trouble, self.replayed, self.ids = {}, {}, {}, (f"run-{n}" for n in range(99))
        model.script(self.answer)

    def answer(self, request):
        usage = {"prompt_tokens": 10, "completion_tokens": request.number}
        return self.trouble.get(request.number) or Reply(f"reply {request.number}", usage=usage)

    def new_run(self, budget=None):
        self.budgets[run_id := next(self.ids)] = self.pick.choice(BUDGETS) if budget is None else budget
        return run_id, flow(*self.pick.choice(SHAPES)), self.budgets[run_id]

    def cause(self, trouble):
        self.trouble[number := len(self.model.requests) + self.pick.randint(1, 4)] = trouble
        return number

    def some_run(self):
        return self.client.get(self.pick.choice(list(self.budgets)))

    def start(self):
        run_id, source, budget = self.new_run()
        self.client.run(source, id=run_id, **budget)

    def reuse(self):
        earlier = self.some_run().id
        run_id, source, budget = self.new_run()
        self.client.run(source, id=run_id, reuse=earlier, **budget)

    def fail_and_resume(self):
        run_id, source, budget = self.new_run({"max_calls": 20})
        self.cause(Reply.error(401))
        assert self.client.run(source, id=run_id, **budget).status == "failed"
        self.resume(run_id)

    def cancel(self):
        run_id, source, _ = self.new_run({})
        held = self.cause(Reply("held", hold=threading.Event()))
        running = threading.Thread(target=self.client.run, args=(source,), kwargs={"id": run_id})
        running.start()
        self.model.wait_for(held)
        self.client.get(run_id).cancel()
        running.join()
        assert self.model.requests[held - 1].closed.wait(30)

    def kill_and_resume(self):
        run_id, source, _ = self.new_run({"max_calls": 6})
        held = self.cause(Reply("held", hold=threading.Event()))
        process = self.cli.spawn(
            "run", self.cli.file(source), "--id", run_id, "--max-calls", 6, "--app", "family_app.py"
        )
        self.model.wait_for(held)
        process.kill()
        process.wait()
        self.resume(run_id)

    def resume(self, run_id):
        run = self.client.get(run_id)
        is_cut_in_the_program = not any(
            each.path == "own" and each.status == "completed" for each in run.status().steps
        )
        if is_cut_in_the_program:
            self.replayed[run_id] = [turn for turn in run.transcript() if turn.path == "own"]
        assert self.client.resume(run_id).status == "completed"

    def fork(self):
        original = self.some_run()
        options = {"max_calls": 7} | self.pick.choice(
            [{}, {"max_iterations": 2}, {"max_iterations": 5}, {"after_iteration": 1}]
        )
        preview = original.fork(dry_run=True, **options)
        fork = original.fork(id=next(self.ids), **options)
        ended, reused = fork.result(), sum(turn.reused for turn in fork.transcript())
        self.budgets[fork.id] = {"max_calls": 7} | {
            f"max_{name}": limit for name, limit in preview.budget.items()
        }
        assert reused <= preview.most_reused_turns, preview
        assert reused >= preview.reused_turns or ended.stop_reason == "budget", preview
        assert preview.paid_from or not ended.cost.calls, preview

    def check(self):
        requests, rows = self.model.requests, self.client.cost().calls
        troubled = Counter(
            "refused" if self.trouble[n].status == 401 else "unconfirmed" for n in self.trouble
        )
        answered = [request.number for request in requests if request.number not in self.trouble]
        assert sorted(row.output_tokens for row in rows if row.state == "answered") == answered
        assert Counter(row.state for row in rows if row.state != "answered") == troubled
        runs = self.client.list(limit=999)
        for run_id, budget in self.budgets.items():
            cost = self.client.get(run_id).status().cost
            assert cost.calls <= budget.get("max_calls", 999), run_id
            assert cost.usd <= Decimal(str(budget.get("max_usd", 1))), run_id
            family = [run_id, *(each.id for each in runs if each.parent == run_id)]
            free = [turn for each in family for turn in self.client.get(each).transcript() if turn.reused]
            free += self.replayed.get(run_id, [])
            assert cost.reused_usd == sum(price_of(int(turn.text.split()[1])) for turn in free), run_id


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, sized(4, 30)))]
)
@pytest.mark.long
def test_the_ledger_the_budgets_the_savings_and_the_previews_hold(seed, client, cli, model):
    cli.file(
        f"import sys\nsys.path.insert(0, {str(Path(__file__).parent.parent)!r})\nimport {__name__}\n",
        "family_app.py",
    )
    world = World(seed, client, cli, model)
    actions = [
        world.start,
        world.reuse,
        world.fail_and_resume,
        world.cancel,
        world.kill_and_resume,
        *[world.fork] * 4,
    ]
    world.start()
    for action in world.pick.sample(actions, len(actions)):
        print(action.__name__)
        action()
    world.check()
