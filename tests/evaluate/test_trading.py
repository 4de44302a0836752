import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualcast.evaluate.portfolio import long_positive, long_short, max_drawdown, sharpe_terms, trade

NAN = np.nan


def run(series, orders, cost=0.0, interest=0.0, ended=()):
    prices = np.array(series, dtype=float).T
    targets = {bar: np.array([weights], dtype=float) for bar, weights in orders.items()}
    ledger = trade(prices, targets, cost, interest, np.isin(range(len(series)), ended))
    return ledger.equity[:, 0], ledger.traded[:, 0]


def test_up_half_then_down_half():
    equity, _ = run([[100, 100, 150, 75]], {0: [1]})
    assert equity[-1] - 1 == pytest.approx(-0.25)
    assert max_drawdown(equity) == pytest.approx(0.5)


def test_the_move_after_the_origin_is_not_earned():
    assert run([[100, 200, 220]], {0: [1]})[0] == pytest.approx([1, 1, 1.1])


def test_costs_are_paid_both_ways_and_cash_earns_interest():
    equity, traded = run([[10, 10, 10, 10]], {0: [1], 1: [0]}, cost=0.01)
    assert equity == pytest.approx([1, 0.99, 0.98, 0.98])
    assert traded == pytest.approx([0, 1, 1 / 0.99, 0])
    assert run([[10, 11, 12, 13]], {0: [0]}, interest=0.1)[0] == pytest.approx([1, 1.1, 1.21, 1.331])


def test_weights_drift_between_trades():
    assert run([[1, 1, 2, 4], [1, 1, 1, 1]], {0: [0.5, 0.5]})[0] == pytest.approx([1, 1, 1.5, 2.5])


def test_a_ten_day_halt_traps_the_position_and_its_money():
    halted, other = [10, 10, 10, *[NAN] * 10, 5, 50], [1] * 14 + [2]
    equity, traded = run([halted, other], {0: [0.5, 0.5], 2: [0, 1], 6: [0, 1]})
    assert not traded[2:13].any()
    assert equity == pytest.approx([1] * 13 + [0.75, 1.25])


def test_a_series_that_ends_is_sold_at_its_last_price_and_the_rest_go_on():
    ending, other = [10, 10, 6, NAN, NAN, NAN], [1, 1, 1, 1, 1, 2]
    equity, _ = run([ending, other], {0: [0.5, 0.5], 3: [0, 1]}, ended=[0])
    assert equity == pytest.approx([1, 1, 0.8, 0.8, 0.8, 1.6])


def test_a_ruined_short_stays_ruined():
    equity, _ = run([[1, 1, 5, 1, 1]], {0: [-0.5]})
    assert list(equity) == [1, 1, 0, 0, 0]
    assert np.isfinite(sharpe_terms(equity, 0, 252)).all()


@given(st.integers(0, 10**6))
def test_with_any_gaps_a_long_portfolio_is_finite_unlevered_and_causal(seed):
    rng = np.random.default_rng(seed)
    prices = np.where(rng.random((4, 40)) < 0.3, NAN, rng.lognormal(0, 1, (4, 40)))
    orders = {bar: long_positive(rng.normal(size=4)) for bar in range(0, 40, 3)}
    equity, _ = run(prices, orders)
    assert (equity > 0).all()
    prices[:, 25:] *= 10
    assert run(prices, orders)[0][:25] == pytest.approx(equity[:25])


def test_rules():
    predicted = np.array([0.3, -0.1, 0.0, 0.1])
    assert list(long_positive(predicted)) == [0.5, 0, 0, 0.5]
    assert list(long_short(predicted)) == [0.375, -0.375, -0.125, 0.125]
    assert not long_positive(-np.ones(3)).any() and not long_short(np.ones(3)).any()


def test_sharpe_is_annual_and_net_of_the_risk_free_rate():
    returns = np.tile([0.012, -0.008], 100)
    equity = np.cumprod([1, *(1 + returns)])
    assert sharpe_terms(equity, 0.001, 400).mean() == pytest.approx(0.001 / 0.01 * 20)
    assert sharpe_terms(1.001 ** np.arange(50), 0.001, 400) is None
