"""Summary tokens as numbers: what a distribution over them expects, and the token nearest to that."""

import numpy as np

from dualcast.grammar import PATCH
from dualcast.tokenizer import Tokenizer


class Regimes:
    def __init__(self, tokenizer: Tokenizer) -> None:
        drift, volatility = (values.cpu().numpy() for values in tokenizer.regimes())
        self.returns, self.log_volatility = PATCH * drift, np.log(volatility)
        """Of a whole patch, by summary token."""

    def expect(self, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean return and log volatility under probabilities [..., code]."""
        return (probabilities * self.returns).sum(-1), (probabilities * self.log_volatility).sum(-1)

    def spread(self, probabilities: np.ndarray) -> float:
        """The standard deviation of the return over the patches of probabilities [patch, code]."""
        deviations = self.returns - self.expect(probabilities)[0][:, None]
        return float(np.sqrt((probabilities * deviations**2).sum()))

    def nearest(self, total: float, log_volatility: float, earlier: np.ndarray) -> int:
        """The token that best brings the return of the `earlier` ones to `total`, so errors do not add up."""
        miss = (self.returns[earlier].sum() + self.returns - total) / np.exp(log_volatility) / PATCH**0.5
        return int(np.argmin(miss**2 + (self.log_volatility - log_volatility) ** 2))
