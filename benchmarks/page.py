"""How long the web page takes to open over a large store, in Chromium."""

from __future__ import annotations

import shutil
import time

from playwright.sync_api import sync_playwright

from benchmarks.large_stores import copy_run
from benchmarks.rig import Rig, chain_of, spread
from rondel import Client

_RUNS, _TURNS = 10_000, 5000
_VIEWS = {
    f"the list of {_RUNS:,} runs": ("#/", "tbody tr:nth-child(20)"),
    f"a run of {_TURNS:,} turns": ("#/runs/long", "svg.chart"),
    "its conversation": ("#/runs/long/conversation", ".turn .text"),
    "its ledger": ("#/runs/long/ledger", "tbody tr:nth-child(20)"),
}


def opening(rig: Rig) -> None:
    """from a blank tab until the view is on the screen, in seconds"""
    with Client(env=rig.env) as client:
        assert client.run(chain_of(_TURNS), id="long").turns == _TURNS
        client.run(chain_of(6), id="short")
    copy_run(rig, "short", _RUNS - 2)
    server = rig.server("serve", "--port", "0")
    assert server.stdout is not None
    link = server.stdout.readline().split()[1]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()
        for name, (place, shown) in _VIEWS.items():
            seconds = []
            for _ in range(rig.repeats):
                page.goto("about:blank")
                began = time.monotonic()
                page.goto(link + place, wait_until="commit")
                page.wait_for_function("shown => document.querySelector(shown)", arg=shown)
                seconds.append(time.monotonic() - began)
            print(f"  {name:<26}{spread(seconds, 2)}")
        browser.close()
