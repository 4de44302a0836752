"""A skfolio prior whose scenarios are a forecast's joint paths."""

import os
from typing import Any, Self

import numpy as np
import pandas as pd
from skfolio.prior import BasePrior, EmpiricalPrior
from sklearn.utils.validation import validate_data

from dualcast.display import named_reasons
from dualcast.errors import InputError
from dualcast.integrations import forecast_columns


class DualCastPrior(BasePrior):
    """Scenarios of the simple returns over the `horizon` bars after the last row that it is fitted on.

    `model` is a folder or a Hub id, by default dualcast-mini. The rest are as in `DualCast.forecast`.
    """

    def __init__(
        self,
        horizon: int = 1,
        *,
        model: str | os.PathLike[str] | None = None,
        paths: int | None = None,
        events: Any = None,
        calendar: str | None = None,
        jumps: str | None = None,
        seed: int = 0,
        device: str | None = None,
    ) -> None:
        self.horizon, self.model, self.paths, self.events = horizon, model, paths, events
        self.calendar, self.jumps, self.seed, self.device = calendar, jumps, seed, device

    def fit(self, X: Any, y: Any = None, **fit_params: Any) -> Self:
        """`X` holds simple returns, as `prices_to_returns` gives them."""
        returns = pd.DataFrame(
            validate_data(self, X, ensure_all_finite="allow-nan"),
            getattr(X, "axes", [None])[0],
            getattr(X, "columns", None),
        )
        if (returns <= -1).any(axis=None) or np.nanmedian(returns) > 0.5:
            raise InputError("the prior takes simple returns, such as 0.01, and not prices or percentages")
        settings = self.get_params()
        forecast, rows = forecast_columns(100 * (1 + returns).cumprod(), **settings)
        if forecast.unaligned:
            raise InputError(f"these cannot be aligned with the others: {named_reasons(forecast.unaligned)}")
        scenarios = forecast.scenarios().to_numpy()[:, rows]
        self.return_distribution_ = EmpiricalPrior().fit(scenarios).return_distribution_
        return self
