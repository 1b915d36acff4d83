"""Scores over problems that each have several samples."""

import math

import numpy as np
from jaxtyping import Float
from scipy import stats


def mean_interval(per_problem: Float[np.ndarray, " problems"], bounded: bool) -> list[float] | None:
    """A 95% interval for the mean. Problems are the independent units; samples of one problem are not.

    Scores `bounded` by 0 and 1 get Wilson's interval, at the sample size that their variance implies, so that
    it stays honest at 0% and 100%. Others get Student's.
    """
    count, mean = len(per_problem), float(per_problem.mean())
    if not bounded:
        if count < 2:
            return None
        radius = float(stats.t.ppf(0.975, count - 1) * stats.sem(per_problem))
        return [mean - radius, mean + radius]
    variance = float(per_problem.var())
    size = count * mean * (1 - mean) / variance if variance > 1e-12 else count
    pull = float(stats.norm.ppf(0.975)) ** 2 / size
    centre, radius = mean + pull / 2, math.sqrt(pull * mean * (1 - mean) + pull**2 / 4)
    return [max(0, (centre - radius) / (1 + pull)), min(1, (centre + radius) / (1 + pull))]


def mean_per_token(
    sums: Float[np.ndarray, " problems"], lengths: Float[np.ndarray, " problems"]
) -> tuple[float, list[float] | None]:
    """Of a quantity that is never negative, with its interval."""
    mean = float(sums.sum() / lengths.sum())
    # It is a ratio of sums; this is its linearisation, problem by problem.
    interval = mean_interval(mean + (sums - mean * lengths) / lengths.mean(), bounded=False)
    return mean, interval and [max(0.0, interval[0]), interval[1]]


def pass_at_k(correct: Float[np.ndarray, "problems samples"]) -> dict[str, float]:
    """The unbiased estimate 1 - C(wrong, k) / C(samples, k), for powers of two and all the samples."""
    samples = correct.shape[1]
    wrong = [int(count) for count in (correct == 0).sum(1)]
    return {
        str(k): 1 - sum(math.comb(count, k) for count in wrong) / (len(wrong) * math.comb(samples, k))
        for k in sorted({2**power for power in range(samples.bit_length())} | {samples})
    }
