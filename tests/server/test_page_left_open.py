"""A page that is left open through a crash ends up as a new one, and agrees with the terminal."""

import json
import re
import shutil
import sys
import threading
from collections import Counter
from dataclasses import replace
from decimal import Decimal

import pytest
from playwright.sync_api import expect

from git_repositories import make_repository, with_plan
from kinds import CASES, KINDS, OPTIMIZE, PLAN, answer, run_of
from rondel.testing import Reply
from support import ROOT, eventually, free_port

BADGES = {"passed": "Passed", "done": "Finished", "not_passed": "Not all passed"}
DURABLE = """
import openai, rondel

@rondel.durable
def both(name):
    return [openai.OpenAI().responses.create(model="gpt-4o-mini", input=f"{name} {n}").output_text for n in "ab"]

if __name__ == "__main__":
    both.start("case-durable", run_id="case-durable")
"""
GROUPS = {
    "loops": {name: KINDS[name] for name in ("repeat", "judge", "talk", "nested")},
    "steps": {name: KINDS[name] for name in ("for_each", "parallel", "tools", "branches")},
    "results": {"optimize": OPTIMIZE, "cases": CASES, "plan": PLAN},
    "programs": {"exec": None, "durable": None},
}


@pytest.mark.long
@pytest.mark.parametrize("group", GROUPS)
def test_a_page_left_open_through_a_killed_worker_and_a_restart(group, open_page, cli, client, model):
    release, asked = threading.Event(), Counter()

    def held_at_the_second(request):
        asked[run_id := run_of(request)] += 1
        given = answer(request)
        reply = (
            given
            if isinstance(given, Reply)
            else Reply(given if isinstance(given, str) else json.dumps(given))
        )
        return replace(reply, hold=release if asked[run_id] > 1 else None)

    def serve():
        server = cli.but(RONDEL_API_TOKEN="the-token").spawn(
            "serve", "--port", port, "--allow-shell", "--app", "kinds"
        )
        assert server.stdout.readline().startswith("Open"), server.log.read_text()
        return server

    model.script(held_at_the_second)
    make_repository("case-optimize")
    with_plan("one", "hard", folder="case-plan")
    shutil.copy(ROOT / "tests/gateway/programs/asking.py", ".")
    cli.env["PYTHONPATH"] = str(ROOT / "tests")
    port, ids = free_port(), [f"case-{name}" for name in GROUPS[group]]
    workers = [serve()]
    pages = {
        (run_id, tab): open_page(f"http://127.0.0.1:{port}", f"#/runs/{run_id}{tab}")
        for run_id in ids
        for tab in ("", "/timeline")
    }
    if group == "programs":
        workers.append(
            cli.spawn(
                "exec", "--id", "case-exec", "--", sys.executable, "asking.py", "case-exec a", "case-exec b"
            )
        )
        workers.append(cli.spawn(command=[sys.executable, cli.file(DURABLE, "program.py")]))
    else:
        for run_id, source in zip(ids, GROUPS[group].values(), strict=True):
            client.start(source, run_id, id=run_id)
    eventually(lambda: all(asked[run_id] > 1 for run_id in ids))
    for page in pages.values():
        expect(page.locator("h1")).to_contain_text("Running")
    for worker in workers:
        worker.kill()
        worker.wait()
    for page in pages.values():
        expect(page.locator(".trouble").first).to_contain_text("The server does not answer")
    release.set()
    serve()
    for run_id in ids if group == "programs" else ():
        cli("resume", run_id)

    for (run_id, tab), page in pages.items():
        client.get(run_id).result()
        status = cli.json("status", run_id)
        expect(page.locator("h1 .badge").first).to_have_text(BADGES[status["verdict"]])
        expect(page.locator(".why")).to_have_text(status["explanation"].replace("`", ""))
        spend, turns, tokens, _ = (
            re.match(r"\$?([\d.,]+)", text)[1].replace(",", "")
            for text in page.locator(".figures dd").all_inner_texts()
        )
        cost = status["cost"]
        assert Decimal(spend) == pytest.approx(Decimal(cost["usd"]), rel=Decimal("0.005"))
        assert (int(turns), int(tokens)) == (status["turns"], cost["input_tokens"] + cost["output_tokens"])
        fresh = open_page(f"http://127.0.0.1:{port}", f"#/runs/{run_id}{tab}")
        fresh.wait_for_load_state("networkidle")
        expect(page.locator("main")).to_have_text(fresh.locator("main").text_content())
        if tab:
            expect(page.locator("[data-kind=wait]").first).to_contain_text("Its worker was lost")
        fresh.close()
        page.close()
