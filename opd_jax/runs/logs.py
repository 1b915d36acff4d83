"""Where the leading host sends metrics: the run directory, the terminal, TensorBoard and Weights & Biases."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax

from opd_jax.checkpoints.run import Run
from opd_jax.config import Config
from opd_jax.console import console, progress_bar, say
from opd_jax.data.conversations import Conversation, for_teacher
from opd_jax.data.sources import Conversations
from opd_jax.errors import UserError
from opd_jax.evaluation.tasks import headline
from opd_jax.files import copy_file, is_remote, make_folder, write_json
from opd_jax.fingerprints import checksum
from opd_jax.parallel import hosts
from opd_jax.parallel.mesh import describe_mesh
from opd_jax.runs.board import Board, evaluation_scalars
from opd_jax.runs.setup import Setup

_SHOWN_ANSWERS = 4
_SHOWN_CHARACTERS = 2000


def check_logging(config: Config) -> None:
    if config.logging.wandb_project and not find_spec("wandb"):
        raise UserError("logging.wandb_project needs the wandb package: pip install wandb.")


def introduce(setup: Setup, start: int) -> None:
    config, loader = setup.config, setup.sizing.loader
    mesh = describe_mesh(loader.mesh.shape)
    doing = f"Resuming after step {start}" if start else "Training"
    say(f"{doing} on a {jax.default_backend()} mesh of {mesh}, with {loader.kernels.attention} attention.")
    if start and config.optimizer.schedule != "constant":
        say(f"The learning rate follows a schedule that ends at step {config.steps}.")
    for name, source in zip(config.sources, setup.sources, strict=True):
        say(f"{name}: " + ", ".join(f"{count:,} {what}" for what, count in source.counts.items() if count) + ".")
        if isinstance(source, Conversations):
            _show_first_prompt(setup, source)


def _show_first_prompt(setup: Setup, source: Conversations) -> None:
    chat, teacher_chat, agent = setup.models.chat, source.reader.teacher_chat, setup.agent
    if agent and setup.config.batch.rollout_share:
        start = Conversation(source.messages(0), source.row(0))
        opening = hosts.on_leader(lambda: agent.opening(start))
        ours, theirs = chat.render(opening), chat.render(for_teacher(setup.config.teacher, start.row, opening))
        shown = None  # all, since the tools come first and may be long
    else:
        ids, shown = source.prompts(0), _SHOWN_CHARACTERS
        ours, theirs = chat.decode(ids[0]), (teacher_chat or chat).decode(ids[1])
    say(f"The first prompt is {repr(ours)[:shown]}")
    if theirs != ours:
        say(f"The teacher sees {repr(theirs)[:shown]}")
    if teacher_chat:
        say("The teacher has another tokenizer. Tokens are aligned on their bytes; see aligned_share.")


class Logs:
    def __init__(self, run: Run, config: Config, start: int, stack: ExitStack):
        self.run, self.steps, self.settings = run, config.steps, config.logging
        events = run.path / "tensorboard"
        self.staging = Path(stack.enter_context(TemporaryDirectory())) if is_remote(events) else None
        stack.callback(self.upload)
        self.board = stack.enter_context(closing(Board(self.staging or events, start)))
        self.wandb = None
        if config.logging.wandb_project:
            import wandb

            identity = checksum([run.record["id"], str(run.path.resolve())])  # a copy of a run is another run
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
        self.run.log(metrics, samples)
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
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
        self._scalars(step, evaluation_scalars(result))
        say(f"At step {step}, {headline(result)}")
        for row in result["rows"][:: result["samples"]][:_SHOWN_ANSWERS]:
            if "response" in row:
                say(f"  {row['prompt']!r:.100}\n    -> {row['response']!r:.200}")

    @contextmanager
    def profiling(self, step: int) -> Iterator[None]:
        """Traces the steps that `logging.profile` names, into RUN/profile/STEP/."""
        if not self.settings.profiles(step):
            yield
            return
        with TemporaryDirectory() as folder:
            with jax.profiler.trace(folder), jax.profiler.StepTraceAnnotation("step", step_num=step):
                yield
            for file in Path(folder).rglob("*.*"):
                target = self.run.path / "profile" / str(step) / file.relative_to(folder).as_posix()
                make_folder(target.parent)
                copy_file(file, target)

    def upload(self) -> None:
        """An object store cannot be appended to, so TensorBoard's events are copied there now and then."""
        for file in self.staging.iterdir() if self.staging else ():
            copy_file(file, self.run.path / "tensorboard" / file.name)

    def _scalars(self, step: int, values: dict[str, float]) -> None:
        self.board.add(step, values)
        if self.wandb:
            self.wandb.log(values, step=step)
