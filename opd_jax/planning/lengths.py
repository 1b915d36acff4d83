"""How long a run's completions are: log-normal, and cut at the limit."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from scipy.optimize import brentq
from scipy.stats import norm

_USUAL_SIGMA = 0.8
_SAMPLE = 512


class LogNormal(NamedTuple):
    median: float  # tokens
    sigma: float = _USUAL_SIGMA  # of the logarithm

    def sample(self, limit: int) -> Int[np.ndarray, " rollouts"]:
        """Evenly spaced quantiles, shuffled."""
        lengths = self.median * np.exp(self.sigma * norm.ppf((np.arange(_SAMPLE) + 0.5) / _SAMPLE))
        return np.random.default_rng(0).permutation(np.clip(np.round(lengths), 1, limit).astype(int))

    @classmethod
    def fitted(cls, mean: float, truncated_share: float, limit: int) -> "LogNormal":
        """To a run's mean length, and to its share of cut rollouts if that tells the spread."""

        def having(sigma: float) -> "LogNormal":
            def excess(log_median: float) -> float:
                return float(cls(math.exp(log_median), sigma).sample(limit).mean()) - min(max(mean, 1), limit)

            return cls(math.exp(brentq(excess, -20, 40)), sigma)

        def miss(fit: LogNormal) -> float:
            return abs(norm.sf(math.log(limit / fit.median) / fit.sigma) - truncated_share)

        if not 0.01 < truncated_share < 0.99:
            return having(_USUAL_SIGMA)
        return min((having(tenths / 10) for tenths in range(1, 21)), key=miss)
