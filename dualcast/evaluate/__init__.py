"""Walk-forward backtests: does a forecaster beat doing nothing on these prices?"""

from dualcast.evaluate.result import Backtest
from dualcast.evaluate.walk import backtest

__all__ = ["Backtest", "backtest"]
