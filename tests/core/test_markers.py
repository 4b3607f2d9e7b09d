"""When a reply gives a stop word, and when it only mentions one."""

import pytest

from rondel_core.replies.markers import doubt_about, has_marker, is_bare_marker


@pytest.mark.parametrize(
    "reply",
    [
        *(
            "DONE",
            "**DONE**",
            "## DONE",
            "All fixed. DONE.",
            "Verdict: DONE",
            "DONE: nothing to add",
            "DONE!",
        ),
        *(
            "A draft.\n\nDONE\n",
            "DONE\n\nIt reads well.",
            "**Verdict:** DONE",
            "No issues remain. DONE",
            "✅ DONE",
        ),
        *(
            "<think>not yet? yes</think>\nDONE",
            "DONE: no changes needed",
            "Text.\n---\n_DONE_",
            "DONE. Nice work.",
        ),
        "Never look back\nDONE",
    ],
)
def test_a_marker_that_is_given_passes(reply):
    assert has_marker(reply, "DONE")


@pytest.mark.parametrize(
    "reply",
    [
        *(
            "NOT DONE",
            "Two tests fail, so I am holding back DONE",
            "I cannot say: DONE",
            "UNDONE",
            "done",
            "DONE?",
        ),
        *('You told me to say "DONE"', '"DONE"', "> DONE", "```\nDONE\n```", "Fix it.\n```\nDONE", "`DONE`"),
        *(
            "<think>DONE</think>More work.",
            "Start.\nDONE\nMore to do.",
            "DONE: no",
            "DONE: not yet",
            "NOT_DONE",
        ),
        *(
            "I can't say:\nDONE",
            "This is NOT\nDONE",
            "Not... DONE",
            "When it is right I will say: DONE",
            "~~DONE~~",
        ),
        *(
            "DONE, but the tests fail",
            "Status: not DONE",
            "DONE is what I will say later.",
            "",
            "DONE\nNo, NOT DONE",
        ),
    ],
)
def test_a_marker_that_is_only_mentioned_does_not(reply):
    assert not has_marker(reply, "DONE")


@pytest.mark.parametrize(
    "marker", ["<promise>COMPLETE</promise>", "[OK]", "SHIP IT", "VERDICT: DONE", "完成"]
)
def test_any_marker_works(marker):
    assert has_marker(f"Fine.\n{marker}", marker)
    assert not has_marker(f"It is not {marker}", marker)


@pytest.mark.parametrize(
    ("reply", "bare"),
    [
        ("DONE", True),
        ("**DONE.**\n", True),
        ("Verdict: DONE", True),
        ("A tagline.\nDONE", False),
        ("Boil less. DONE", False),
    ],
)
def test_bare_markers(reply, bare):
    assert is_bare_marker(reply, "DONE") is bare


@pytest.mark.parametrize(
    "reply",
    [
        "All the tests pass now.\n<promise>DONE</promise>",
        "All the tests pass now. <promise>DONE</promise>",
        "<DONE/>",
        "It reads well.\n<DONE />",
        '{"status": "DONE"}',
        '```json\n{"status": "DONE", "notes": "Fixed two typos"}\n```',
        "### __DONE__",
        "全部修改完毕。DONE",
        "结论：DONE",
    ],
)
def test_a_marker_passes_in_a_tag_in_json_in_a_heading_and_after_chinese(reply):
    assert has_marker(reply, "DONE")


@pytest.mark.parametrize(
    "reply",
    [
        "DONE: 3 of 7 tasks. Four remain.",
        "DONE: 60%",
        "- [ ] DONE",
        "DONE？",
        "Login: DONE\nSearch: broken\nVerdict: FAIL",
        "Login: DONE\nSearch: two tests fail\nVerdict: needs more work",
        "Login: DONE\nSearch: broken\nVerdict: NOT DONE",
        "Search: failing\nLogin: DONE",
        '{"login": "DONE", "status": "FAILED"}',
        "还没有DONE",
    ],
)
def test_a_marker_for_part_of_the_work_or_in_a_question_does_not_pass(reply):
    assert not has_marker(reply, "DONE")


@pytest.mark.parametrize("reply", ["DONE: 7 of 7 tasks.", "Login: DONE\nVerdict: DONE"])
def test_a_marker_for_all_of_the_work_passes(reply):
    assert has_marker(reply, "DONE")


@pytest.mark.parametrize(
    ("reply", "doubt"),
    [
        ("> DONE", "quoted"),
        ("Start.\nDONE\nMore to do.", "middle"),
        ("DONE？", "sentence"),
        ("- [ ] DONE", "negated"),
        ("DONE: 3 of 7 tasks. Four remain.", "partial"),
        ("Login: DONE\nVerdict: FAIL", "contradicted"),
        ("DONE", None),
        ("More to do.", None),
    ],
)
def test_a_marker_that_does_not_pass_has_a_reason(reply, doubt):
    assert doubt_about(reply, "DONE") == doubt


@pytest.mark.parametrize(
    "reply",
    [
        "DONE. However, the price is wrong and must be fixed.",
        "DONE\nActually wait, the second paragraph is still wrong.",
        "Remaining work:\n1. Fix the date\n2. DONE",
    ],
)
def test_a_second_thought_or_a_list_of_work_is_no_verdict(reply):
    assert not has_marker(reply, "DONE")
