"""Where the leading host sends metrics: the run directory, the terminal, TensorBoard and Weights & Biases."""

import math
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tensorboardX import SummaryWriter

from opd_jax.checkpoints.run import Run
from opd_jax.config import Config
from opd_jax.console import console, progress_bar, say
from opd_jax.errors import UserError
from opd_jax.evaluation.tasks import headline
from opd_jax.files import copy_file, is_remote, write_json
from opd_jax.fingerprints import checksum

_SHOWN_ANSWERS = 4


def check_logging(config: Config) -> None:
    if config.logging.wandb_project and not find_spec("wandb"):
        raise UserError("logging.wandb_project needs the wandb package: pip install wandb.")


class Logs:
    def __init__(self, run: Run, config: Config, start: int, stack: ExitStack):
        self.run, self.steps = run, config.steps
        events = run.path / "tensorboard"
        self.staging = Path(stack.enter_context(TemporaryDirectory())) if is_remote(events) else None
        stack.callback(self.upload)
        # tensorboardX would take a relative path that begins with "s3" or "gs" for a bucket.
        board = SummaryWriter(str((self.staging or events).resolve()), purge_step=start + 1 if start else 0)
        self.board = stack.enter_context(board)
        self.wandb = None
        if config.logging.wandb_project:
            import wandb

            identity = checksum([str(run.path.resolve()), config.model_dump(exclude={"steps"})])
            self.wandb = wandb.init(
                project=config.logging.wandb_project,
                name=run.path.name,
                id=identity,
                resume="allow",
                config=config.model_dump(),
                dir=self.staging or run.path,
            )
            stack.callback(self.wandb.finish)
        self.bar = stack.enter_context(progress_bar())
        self.job = self.bar.add_task("compiling", total=config.steps, completed=start)

    def step(self, metrics: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        self.run.log({name: finite.get(name) for name in metrics}, samples)
        self._scalars(finite.pop("step"), finite)

        shown: list[str] = [name for name in ("reverse_kl", "reward") if name in metrics] or ["loss"]
        line = f"step {metrics['step']}/{self.steps}"
        line += "".join(f"  {name.replace('reverse_kl', 'KL')} {metrics[name]:.3f}" for name in shown)
        line += f"  stop {metrics.get('stop_rate', 0):.0%}  {metrics['tokens_per_second']:,.0f} tokens/s"
        self.bar.update(self.job, completed=metrics["step"], description=line)
        if not console.is_terminal:
            left = round((self.steps - metrics["step"]) * metrics["step_seconds"])
            say(f"{line}  {left // 3600}:{left // 60 % 60:02}:{left % 60:02} left")

    def evaluation(self, label: str, step: int, result: dict[str, Any]) -> None:
        write_json(self.run.evaluation_file(label, step), result)
        names = [name for name in ("accuracy", "reverse_kl", "mean_length", "truncated_share") if name in result]
        self._scalars(step, {f"eval/{result['task']}/{name}": result[name] for name in names})
        say(f"At step {step}, {headline(result)}")
        for row in result["rows"][:: result["samples"]][:_SHOWN_ANSWERS]:
            say(f"  {row['prompt']!r:.100}\n    -> {row['response']!r:.200}")

    def upload(self) -> None:
        """An object store cannot be appended to, so TensorBoard's events are copied there now and then."""
        for file in self.staging.iterdir() if self.staging else ():
            copy_file(file, self.run.path / "tensorboard" / file.name)

    def _scalars(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.board.add_scalar(name, value, step)
        if self.wandb:
            self.wandb.log(values, step=step)
