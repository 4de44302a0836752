"""Walk-forward backtests: does a forecaster beat the baselines on these prices?"""

from dualcast.evaluate.walk import Backtest, backtest

__all__ = ["Backtest", "backtest"]
