"""A missing number gives no score."""

import pytest

from support import flow


@pytest.mark.parametrize(
    ("score", "loss"),
    [("-loss", "null"), ("-loss", "0 / 0"), ("0 - loss", "''"), ("-Math.abs(loss)", "null")],
)
def test_a_missing_number_gives_no_score(client, loss, score):
    steps = [{"id": "loss", "set": f"[0.5, {loss}, 0.2][iteration - 1]"}]
    run = client.run(flow({"repeat": {"times": 3, "score": score, "steps": steps}}))
    assert run.loops[0].scores == [-0.5, None, -0.2]
    assert run.output == 0.2


def test_blank_text_that_is_joined_inside_a_score_is_still_text(client):
    run = client.run(
        flow({"repeat": {"times": 1, "score": "('x' + ' ' + 'y').length", "steps": [{"set": "1"}]}})
    )
    assert run.loops[0].scores == [3]
