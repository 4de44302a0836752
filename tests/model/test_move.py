"""What a move does to paths, and the words that may stand beside it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualcast.model.move import Move
from dualcast.news.rationale import contradicts, describe_move

PATHS = np.random.default_rng(0).standard_normal((80, 4001)).cumsum(0)


def on_bar(bar, shift, factor):
    move = Move.even()
    move.shifts[bar], move.factors[bar] = shift, factor
    return move


@given(st.integers(0, 63), st.floats(-3, 3), st.floats(0.2, 6))
def test_a_move_shifts_and_scales_its_own_bar_and_no_other(bar, shift, factor):
    moved, only = on_bar(bar, shift, factor).apply(PATHS), np.arange(80) == bar
    spreads = [np.diff(own, axis=0, prepend=0).std(1) for own in (moved, PATHS)]
    np.testing.assert_allclose(spreads[0] / spreads[1], np.where(only, factor, 1), rtol=1e-9)
    np.testing.assert_allclose(np.median(moved, 1) - np.median(PATHS, 1), shift * only.cumsum(), atol=1e-9)
    assert np.array_equal(on_bar(bar, shift, factor).apply(PATHS[:5]), moved[:5])


def test_an_account_gives_the_moves_own_numbers():
    assert describe_move(on_bar(0, np.log(0.98), 2)) == (
        "The news means, for the next bar, a lower price (-2.00%) and a wider range (x2.00)."
    )
    assert describe_move(Move.even(0.064, 1).within(3)).endswith(
        "; and over bars 2 to 3, a higher price (+0.20%)."
    )
    assert describe_move(on_bar(9, 1, 2).within(9)) == "The news changes nothing."


@given(st.floats(-0.5, 0.5), st.floats(0.2, 6))
def test_an_account_never_contradicts_its_move(shift, factor):
    assert not contradicts(describe_move(Move.even(shift, factor)), shift)


@pytest.mark.parametrize(
    ("text", "against_a_rise", "against_a_fall"),
    [
        ("The price is likely to FALL.", True, False),
        ("Strong orders should push it higher.", False, True),
        ("The trend is up. This is negative.", True, False),
        ("It will not rise.", True, True),
        ("股价将下跌", True, False),
        ("The company sells soup.", False, False),
    ],
)
def test_a_text_that_points_the_other_way_is_caught(text, against_a_rise, against_a_fall):
    assert (contradicts(text, 0.01), contradicts(text, -0.01)) == (against_a_rise, against_a_fall)
