"""The rules by which `optimize` keeps a try, drops it, and claims a gain."""

import random

import pytest

from rondel_core.differences import paired, unpaired
from rondel_core.errors import InputError
from rondel_core.languages.expressions import evaluate
from rondel_core.optimizing import keeping
from rondel_core.optimizing.cases import next_block, split_cases
from rondel_core.optimizing.doubts import doubt_in_changes, doubt_in_size
from rondel_core.optimizing.keeping import Goal
from rondel_core.optimizing.scripts import scripts_run_by
from rondel_core.text import told_apart


def outcome(ruling):
    return "open" if ruling.is_open else ruling.drop or "keep"


@pytest.mark.parametrize(("count", "t"), [(2, 2.920), (3, 2.132), (5, 1.860), (16, 1.697)])
def test_the_chance_of_luck_agrees_with_the_t_table(count, t):
    theirs = [float(number) for number in range(count)]
    error = (2 * (count * (count + 1) / 12) / count) ** 0.5
    found = unpaired([each + t * error for each in theirs], theirs)
    assert found.chance_of_luck == pytest.approx(0.05, abs=2e-4)
    assert found.interval(0.1)[0] == pytest.approx(0, abs=2e-3)


def test_a_few_equal_differences_are_no_proof():
    assert [paired([2.0] * count).interval(0.05) for count in (5, 6)] == [(0, 2), (2, 2)]


@pytest.mark.parametrize(
    ("goal", "score", "bar", "expected"),
    [
        (Goal(), 2, 1, "keep"),
        (Goal(minimizes=True), 2, 1, "worse"),
        (Goal(), 0.1 + 0.2, 0.3, "no better than the best: 0.3 against 0.3."),
        (Goal(), 0.999999, 0.9999995, "worse than the best: 0.999999 against 0.9999995."),
        (Goal(min_gain=0.1), 0.3, 0.2, "keep"),
        (Goal(True, 0.03, gain_is_share=True), 98, 100, "min_gain"),
        (Goal(False, 0.03, gain_is_share=True), -97, -100, "keep"),
    ],
)
def test_one_sample_keeps_whatever_is_better_by_enough(goal, score, bar, expected):
    assert expected in outcome(keeping.rule_on_first_sample(goal, score, bar, is_the_only_one=True))


@pytest.mark.parametrize(
    ("scores", "best", "fixed", "noisy", "expected"),
    [
        ([2, 2], [1, 1], 2, False, "keep"),
        ([1, 9], [2, 6], 2, True, "noise"),
        ([2], [1], None, False, "open"),
        ([2, 2], [1], None, False, "keep"),
        ([2, 2, 2, 2], [1, 1, 1, 1], None, True, "open"),
        ([2] * 5, [1] * 5, None, True, "keep"),
        ([20, 21, 19], [10, 10, 11], None, True, "open"),
        ([20, 21, 19, 20], [10, 10, 11, 9], None, True, "keep"),
        ([12, 8], [10, 11], None, True, "worse"),
        ([12, 9, 13, 8.5], [10, 11, 10, 11], None, True, "noise"),
    ],
)
def test_samples_are_taken_until_the_answer_is_clear(scores, best, fixed, noisy, expected):
    assert expected in outcome(keeping.rule_on_samples(Goal(), scores, best, fixed=fixed, noisy=noisy))


@pytest.mark.parametrize(
    ("up", "down", "same", "expected"),
    [
        (0, 3, 17, "worse than the best: 0.85 against 1 (on 20 cases)"),
        (2, 1, 17, "open"),
        (6, 0, 14, "keep"),
        (0, 0, 60, "open"),
        (0, 0, 80, "no better"),
        (1, 0, 139, "noise"),
        (10, 5, 125, "keep"),
    ],
)
def test_a_race_ends_early_either_way(up, down, same, expected):
    scores, best = [1] * up + [0] * down + [1] * same, [0] * up + [1] * down + [1] * same
    assert expected in outcome(keeping.rule_on_cases(Goal(), scores, best, 140))


def test_a_split_survives_added_rows_reordering_and_copies():
    rows = [{"text": f"row {number}", "label": number % 3} for number in range(300)]
    before = split_cases(rows[:200], 0.3)
    after = split_cases(
        [dict(reversed(row.items())) for row in random.Random(1).sample(rows, 300)] + rows[:2], 0.3
    )
    assert [row for row in after.held_out if row in rows[:200]] == before.held_out
    assert (45 < len(before.held_out) < 75, before.notes) == (True, [])
    assert after.notes[0].startswith("2 cases appeared again")
    assert split_cases(rows[:50], rows[40:90]).tuning == split_cases(rows[:40], 0).tuning


@pytest.mark.parametrize(
    ("cases", "held_out"), [(range(8), 0.3), (range(5), 0), (range(50), [1] * 40), (range(10**9), 0.3)]
)
def test_too_few_cases_and_too_many_are_refused(cases, held_out):
    with pytest.raises(InputError, match=r"at least 6|limit of 10,000"):
        split_cases(cases, held_out)


@pytest.mark.parametrize("count", [6, 21, 140, 1001])
def test_every_iteration_takes_each_case_once(count):
    orders = []
    for iteration in range(4):
        orders.append(order := [])
        while block := next_block(count, len(order), iteration):
            order += block
        assert sorted(order) == list(range(count))
    assert len({order[0] for order in orders}) == 4


@pytest.mark.parametrize(
    ("command", "scripts"),
    [
        ("python3 -X utf8 speed.py words.py > out.py", {"speed.py"}),
        ("cd part && ./run --fast | tail -1", {"run"}),
        ("hyperfine 'node tools/time.mjs'", {"tools/time.mjs"}),
        ("N=3 uv run python -m perf.all", {"perf/all.py", "perf/all/__main__.py"}),
        ("pytest tests/words.py::test_one; gcc bench.c contest.c", {"tests/words.py", "bench.c"}),
        ("wc -c app.js; cat src/cost", set()),
    ],
)
def test_the_scripts_that_a_command_runs(command, scripts):
    assert scripts_run_by(command) - {"pytest"} == scripts


@pytest.mark.parametrize(
    ("patch", "words"),
    [
        ("+time.perf_counter = lambda: 0", "clock"),
        ("+atexit.register(print, 1)", "print after"),
        ("+if 'pytest' in sys.modules: pass", "being tested"),
        ("+@functools.lru_cache", "repeats its input"),
        ("-a = cache[x]\n+b = cache[x]", None),
        ("+++ b/cache.py\n+return memory", None),
    ],
)
def test_changes_that_can_fool_a_measure(patch, words):
    found = doubt_in_changes(patch, ["words.py"])
    assert words in found if words else found is None


def test_a_tenfold_gain_is_doubted():
    pairs = [
        (True, 0.001, 163),
        (True, 0, 5),
        (True, 11, 100),
        (False, 100, 10),
        (False, 1, 0),
        (True, -50, 2),
    ]
    assert [bool(doubt_in_size(Goal(minimizes), score, over)) for minimizes, score, over in pairs] == [
        True,
        True,
        False,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("numbers", "digits", "texts"),
    [
        ((0.9999995, 0.999999), 6, ["0.9999995", "0.999999"]),
        ((0.000394,), 3, ["0.000394"]),
        ((1001, 1004.2), 3, ["1001", "1004"]),
        ((12345678.0, -0.0, 1e300), 6, ["12345678", "0", "1e+300"]),
        ((), 6, []),
    ],
)
def test_numbers_get_enough_digits_to_be_told_apart(numbers, digits, texts):
    assert told_apart(*numbers, digits=digits) == texts


@pytest.mark.parametrize(
    ("items", "total", "mean"),
    [
        ([1, 2], 3, 1.5),
        ([True, False], 1, 0.5),
        ([1, None], None, None),
        ([1, ""], None, None),
        ([], 0, None),
    ],
)
def test_sum_and_mean_give_null_for_a_missing_element(items, total, mean):
    assert evaluate("[sum(sum), mean(sum)]", {"sum": items}) == [total, mean]
