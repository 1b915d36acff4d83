"""One learning-rate search for every method, so that none wins a comparison by better tuning."""

import math
from collections.abc import Callable

from opd_jax.errors import DivergedError, UserError

MAX_TRIALS = 7


def tune(score: Callable[[float], float], start: float) -> dict[float, float]:
    """Climbs the rates ... 1e-4, 3e-4, 1e-3 ... from the one nearest `start`, until the best has both neighbours.

    `score` trains at a rate and returns a validation score, of which more is better. Returns the scores of all the
    rates tried, best first; of equals, the one tried first. A rate that diverges scores -inf.
    """
    if not start > 0:
        raise UserError(f"The search must start from a learning rate above 0, not {start}.")

    def rate(rung: int) -> float:
        return float(f"{3 if rung % 2 else 1}e{rung // 2}")

    scores: dict[int, float] = {}
    untried = [round(2 * math.log10(start))]
    while untried and len(scores) < MAX_TRIALS:
        try:
            value = score(rate(untried[0]))
        except DivergedError:
            value = math.nan
        scores[untried[0]] = -math.inf if math.isnan(value) else value
        ranked = sorted(scores, key=lambda rung: -scores[rung])
        untried = [rung for rung in (ranked[0] - 1, ranked[0] + 1) if rung not in scores]
    return {rate(rung): scores[rung] for rung in ranked}
