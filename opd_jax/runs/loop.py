"""The loop around the step: metrics, evaluations and checkpoints."""

import time
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from opd_jax.checkpoints import retention, store
from opd_jax.checkpoints.lock import locked
from opd_jax.checkpoints.record import check_same_experiment, write_record
from opd_jax.checkpoints.run import Run
from opd_jax.config import Config, load_config
from opd_jax.console import say
from opd_jax.errors import DivergedError
from opd_jax.parallel import hosts
from opd_jax.parallel.signals import deferring_signals
from opd_jax.runs.logs import Logs, check_logging, introduce
from opd_jax.runs.progress import Progress
from opd_jax.runs.saved_state import restore_state, to_checkpoint
from opd_jax.runs.setup import Setup, assemble, checkpoint_metadata, set_up
from opd_jax.teachers.probes import agree
from opd_jax.training.metrics import running_totals, sample_texts

MAX_SKIPPED_STEPS = 5  # in a row
MAX_SKIPPED_SHARE = 0.1  # of all updates


def train(config: Config | ConfigDict | str | Path, workdir: str | Path) -> Run:
    """Trains up to `config.steps`, from the latest checkpoint in `workdir` if there is one."""
    config, run = load_config(config), Run(workdir)
    check_logging(config)
    hosts.check_agreement({"the workdir": str(run.path.resolve())})
    setup = _with_served_versions(set_up(config), run)
    progress = Progress(setup, run)
    with ExitStack() as stack:

        def claim() -> int:
            check_same_experiment(run, config, setup.inputs)
            run.check_room(config.steps)
            stack.enter_context(locked(run.path))
            return run.last_step

        start = hosts.on_leader(claim)
        if start < config.steps or (start == config.steps and progress.due(start)):
            Loop(setup, run, progress, start, stack).go()
        elif start == config.steps and hosts.on_leader(lambda: _record_is_behind(run, setup, progress)):
            hosts.on_leader(lambda: _record(run, setup, progress))
    _conclude(run, config, start)
    return run


def _with_served_versions(setup: Setup, run: Run) -> Setup:
    """A server's scores vary in their rounding, so its fingerprint is a number that goes up when they really change."""
    record = hosts.on_leader(lambda: run.record)
    inputs, scores = dict(setup.inputs), dict(setup.probe_scores)
    for key, now in setup.probe_scores.items():
        before, version = record.get("probe_scores", {}).get(key, now), int(record.get("inputs", {}).get(key, 1))
        inputs[key], scores[key] = (str(version), before) if agree(before, now) else (str(version + 1), now)
    return setup._replace(inputs=inputs, probe_scores=scores)


class Loop:
    def __init__(self, setup: Setup, run: Run, progress: Progress, start: int, stack: ExitStack):
        self.setup, self.config, self.run, self.progress = setup, setup.config, run, progress
        self.step, self.state = assemble(setup)
        self.done, self.saved, self.saved_at = start, start, time.monotonic()
        self.metrics: dict[str, Any] = {}
        self.totals: dict[str, int] = {}
        if start:
            self.totals = store.read_metadata(run.path, start)["totals"]
            self.state = restore_state(self.state, run.path, start)
        hosts.on_leader(lambda: _record(run, setup, progress))
        hosts.on_leader(run.rewind)
        introduce(setup, start)
        stack.enter_context(deferring_signals())
        self.saver = stack.enter_context(store.Saver(run.path, self._thin_out))
        self.logs = Logs(run, self.config, start, stack) if hosts.is_leader() else None

    def go(self) -> None:
        config, skipped = self.config, 0
        try:
            self._evaluate()
            while self.done < config.steps:
                self._take_step()
                skipped = _count_skipped(skipped, self.metrics)
                self.saver.check()
                overdue = any(hosts.gather(0 < config.checkpoint.minutes * 60 < time.monotonic() - self.saved_at))
                if self.done == config.steps or self.done % config.checkpoint.every == 0:
                    self._save()
                elif overdue:
                    self._save(passing="The clock saved it.")
                self._evaluate()
        except BaseException as error:
            if store.all_hosts_can_go_on(error) and not self.state.consumed:
                self._save_on_the_way_out()
            raise

    def _take_step(self) -> None:
        number, names, sources = self.done + 1, list(self.config.sources), self.setup.sources
        with self.logs.profiling(number) if self.logs else nullcontext():
            self.state, outcome = self.step(self.state, number)
        metrics = self.step.metrics(self.state, outcome, names)
        self.totals = running_totals(metrics, self.totals, sum(source.total_sampling_flops for source in sources))
        self.done, self.metrics = number, metrics
        if self.logs:
            texts = sample_texts(outcome, names, self.setup.models.chat, self.config.logging.samples)
            self.logs.step(metrics | self.totals, texts)

    def _evaluate(self) -> None:
        due = self.progress.due(self.done)
        for task in due:
            result = self.progress.evaluate(task, self.state, self.done)
            if self.logs:
                self.logs.evaluation(task.label, self.done, result)
        if due and self.done > self.saved:
            steps = range(1, self.done + 1)
            if hosts.on_leader(lambda: self.progress.best(steps)) == self.done:
                self._save(passing="It had the best score so far.")

    def _save(self, passing: str = "") -> None:
        if passing:
            hosts.on_leader(lambda: retention.mark(self.run.path, self.done, "passing", passing))
        items, metadata = to_checkpoint(self.state)
        metadata |= checkpoint_metadata(self.setup, self.metrics) | {"totals": self.totals}
        self.saver.save(self.done, items, metadata)
        self.saved, self.saved_at = self.done, time.monotonic()
        if self.done == self.config.steps:
            self.saver.wait()
            hosts.on_leader(lambda: retention.mark(self.run.path, self.done, "finished", "A command finished here."))
        if self.logs:
            self.logs.upload()

    def _save_on_the_way_out(self) -> None:
        with suppress(DivergedError):  # such weights are not worth keeping
            if self.done > self.saved:
                self._save()
            self.saver.wait()
            if self.done:
                hosts.on_leader(lambda: retention.mark(self.run.path, self.done, "needed", "A command stopped here."))
                say(f"Stopping after step {self.done}. The same command resumes from there.")

    def _thin_out(self) -> None:
        best = self.progress.best(store.saved_steps(self.run.path))
        retention.thin_out(self.run.path, self.config.checkpoint, [best] if best else [])


def _record(run: Run, setup: Setup, progress: Progress) -> None:
    write_record(
        run,
        setup.config,
        setup.inputs,
        student_was=setup.models.student.name,
        data_counts={name: source.counts for name, source in zip(setup.config.sources, setup.sources, strict=True)},
        evaluations=progress.labels,
        probe_scores=setup.probe_scores,
        loss_metrics=list(setup.objective.needs.metrics),
    )
    setup.models.protect(run.path)


def _record_is_behind(run: Run, setup: Setup, progress: Progress) -> bool:
    """A finished run may have had a change accepted, or have gone back to evaluations that it has done before."""
    record = run.record
    changed = any(record["inputs"].get(key, value) != value for key, value in setup.inputs.items())
    return record["steps"] == setup.config.steps and (changed or record.get("evaluations", []) != progress.labels)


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


def _conclude(run: Run, config: Config, start: int) -> None:
    steps = max(start, config.steps)
    updates = steps * config.optimizer.updates_per_batch
    skipped = hosts.on_leader(lambda: sum(line["skipped_updates"] for line in run.metrics()))
    if skipped > MAX_SKIPPED_SHARE * updates:
        raise DivergedError(
            f"{skipped} of {updates} updates were not finite and were skipped, so {run.path} is not the run that was "
            "asked for. Lower optimizer.learning_rate, or check the loss and the models."
        )
    if start > config.steps:
        say(f"{run.path} already has {start} steps, more than the {config.steps} asked for. Nothing was trained.")
    else:
        note = f", with {skipped} of {updates} updates skipped as not finite" if skipped else ""
        say(f"Finished {steps} steps{note}. The model is {run.path}")
