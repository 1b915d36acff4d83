"""Draws the README's figure from the committed results: python -m experiments.post.headline"""

import functools
from pathlib import Path

from matplotlib.axes import Axes

from experiments.post.cities import TASKS
from experiments.post.results import Result, side_by_side
from opd_jax.reports.plots import png

RESULTS = Path(__file__).with_name("results")


def draw(task: str, axes: Axes) -> None:
    _, fewest, most = TASKS[task]
    Result.read(RESULTS / f"smollm-{task}/dense_reward.jsonl").draw("reasoning", "steps", axes)
    axes.set(title=f"Answers of {fewest} to {most} tokens", ylim=(0, 1))


if __name__ == "__main__":
    figure = side_by_side([functools.partial(draw, task) for task in ("short", "long")])
    (RESULTS / "headline.png").write_bytes(png(figure))
