"""How one draft became another."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rondel_core.word_diff import word_diff

# Few words, so that two texts have much in common.
PROSE = st.lists(
    st.sampled_from(["a", "b", "ab", "水", "壶", " ", "  ", "\n", "\r\n", "\t", "\u3000", "\u2028"])
).map("".join)
TEXTS = PROSE | st.text()


def both_texts(pieces):
    return tuple("".join(text for kind, text in pieces if kind != other) for other in ("added", "removed"))


def changes(old, new):
    return [piece for piece in word_diff(old, new) if piece[0] != "same"]


@given(TEXTS, TEXTS)
def test_the_pieces_give_back_both_texts(old, new):
    assert both_texts(word_diff(old, new)) == (old, new)


@given(TEXTS, TEXTS, st.sampled_from([0, 4, 30]))
def test_the_pieces_give_back_texts_that_are_too_long_to_compare_by_the_word(old, new, most_pairs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rondel_core.word_diff._MOST_PAIRS", most_pairs)
        assert both_texts(word_diff(old, new)) == (old, new)


@given(TEXTS)
def test_a_text_does_not_differ_from_itself(text):
    assert changes(text, text) == []


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (
            "You should go, as they should.",
            "You must go, as they should.",
            [("removed", "should"), ("added", "must")],
        ),
        ("one two", "one\ntwo", [("removed", " "), ("added", "\n")]),
        ("one", "one two", [("added", " two")]),
        ("这个水壶很好", "这个水杯很好", [("removed", "壶"), ("added", "杯")]),
    ],
)
def test_only_what_changed_is_marked(old, new, expected):
    assert changes(old, new) == expected


def test_two_far_apart_edits_in_a_text_that_is_first_compared_by_the_line_are_two_words():
    rows = [{"id": number, "state": "open"} for number in range(4_500)]
    old = json.dumps(rows, indent=2)
    rows[0]["state"] = rows[-1]["state"] = "shut"
    assert changes(old, json.dumps(rows, indent=2)) == [("removed", '"open"'), ("added", '"shut"')] * 2
