"""The one loop: steps, metrics, evaluations and checkpoints."""

import time
from contextlib import ExitStack
from pathlib import Path

import jax
from ml_collections import ConfigDict

from opd_jax.checkpoints import store
from opd_jax.checkpoints.lock import locked
from opd_jax.checkpoints.run import Run
from opd_jax.config import Config, load_config
from opd_jax.console import say
from opd_jax.data.sources import Conversations
from opd_jax.errors import DivergedError, Interrupted
from opd_jax.evaluation.evaluate import Evaluation
from opd_jax.parallel import hosts
from opd_jax.parallel.signals import deferring_signals
from opd_jax.training.experiment import Experiment
from opd_jax.training.logs import Logs, check_logging
from opd_jax.training.metrics import running_totals, sample_texts
from opd_jax.training.trainer import Trainer

MAX_SKIPPED_STEPS = 5


def train(config: Config | ConfigDict | str | Path, workdir: str | Path) -> Run:
    """Trains up to `config.steps`, from the latest checkpoint in `workdir` if there is one."""
    config = load_config(config)
    check_logging(config)
    run, experiment = Run(workdir), Experiment(config)
    with ExitStack() as stack:

        def claim() -> int:
            run.check(config, experiment.inputs)
            stack.enter_context(locked(run.path))
            return run.last_step

        start = hosts.on_leader(claim)
        if start < config.steps or (start == config.steps and _evaluations_due(experiment, run, start)):
            _train(experiment, run, start)
    say(f"Finished {max(start, config.steps)} steps. The model is {run.path}")
    return run


def _train(experiment: Experiment, run: Run, start: int) -> None:
    config, trainer, totals = experiment.config, Trainer(experiment), {}
    if start:
        totals = store.read_metadata(run.path, start)["totals"]
        trainer.restore(run.path, start)
    hosts.on_leader(lambda: run.start(config, experiment.inputs))
    _introduce(experiment, start)
    data_set_flops = sum(source.total_sampling_flops for source in experiment.sources)
    done, saved, saved_at, skipped = start, start, time.monotonic(), 0

    def save() -> None:
        nonlocal saved, saved_at
        metadata = experiment.checkpoint_model(metrics).metadata() | {"totals": totals}
        saver.save(done, trainer.student.trainable, trainer.optimizer_state, metadata)
        saved, saved_at = done, time.monotonic()
        if logs:
            logs.upload()

    def evaluate() -> None:
        for evaluation in _evaluations_due(experiment, run, done):
            result = evaluation(trainer.student, trainer.evaluator, f"{run.path.resolve()}@{done}")
            if logs:
                logs.evaluation(evaluation.label, done, result)

    with ExitStack() as stack:
        stack.enter_context(deferring_signals())
        saver = stack.enter_context(store.Saver(run.path, config.checkpoint))
        logs = Logs(run, config, start, stack) if hosts.is_leader() else None
        try:
            evaluate()
            for step in range(start + 1, config.steps + 1):
                metrics, outcomes = trainer.step(step)
                done, totals = step, running_totals(metrics, totals, data_set_flops)
                if logs:
                    logs.step(metrics | totals, sample_texts(experiment, outcomes))
                skipped = _count_skipped(skipped, metrics)
                saver.check()
                overdue = any(hosts.gather(0 < config.checkpoint.minutes * 60 < time.monotonic() - saved_at))
                if overdue or step == config.steps or step % config.checkpoint.every == 0:
                    save()
                evaluate()
        except Interrupted:
            say(f"Stopping after step {done}. The same command resumes from there.")
            if done > saved:
                save()
            raise


def _evaluations_due(experiment: Experiment, run: Run, step: int) -> list[Evaluation]:
    every, evaluations = experiment.config.eval.every, experiment.evaluations
    if not evaluations or (step not in (0, experiment.config.steps) and not (every and step % every == 0)):
        return []
    written = hosts.on_leader(lambda: [run.evaluation_file(each.label, step).exists() for each in evaluations])
    return [evaluation for evaluation, exists in zip(evaluations, written, strict=True) if not exists]


def _introduce(experiment: Experiment, start: int) -> None:
    mesh = " x ".join(f"{name} {size}" for name, size in experiment.loader.mesh.shape.items())
    doing = f"Resuming after step {start}" if start else "Training"
    say(f"{doing} on a {jax.default_backend()} mesh of {mesh}, with {experiment.loader.attention} attention.")
    if start and experiment.config.optimizer.schedule != "constant":
        say(f"The learning rate follows a schedule that ends at step {experiment.config.steps}.")
    for name, source in zip(experiment.names, experiment.sources, strict=True):
        if isinstance(source, Conversations):
            ours, theirs = map(experiment.chat.decode, source.prompts(0))
            say(f"{name}: {len(source)} rows. The first prompt is {ours!r:.2000}")
            if theirs != ours:
                say(f"The teacher sees {theirs!r:.2000}")
        else:
            say(f"{name}: {len(source)} windows of documents.")


def _count_skipped(so_far: int, metrics: dict[str, float]) -> int:
    """The number of steps in a row whose loss or gradient was not finite."""
    if not metrics["skipped_updates"]:
        return 0
    say(f"Step {metrics['step']} had a loss or gradient that was not finite. That update was not applied.")
    if so_far + 1 >= MAX_SKIPPED_STEPS:
        raise DivergedError(
            f"{MAX_SKIPPED_STEPS} steps in a row were not finite. Lower optimizer.learning_rate, or check the models."
        )
    return so_far + 1
