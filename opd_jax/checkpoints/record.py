"""A run's config.json: all that decides its result, by which a restart knows whether it is the same experiment."""

import shlex
import shutil
import subprocess
import uuid
from importlib.metadata import version
from pathlib import Path
from typing import Any

from opd_jax.checkpoints import retention, store
from opd_jax.checkpoints.run import Run
from opd_jax.config import Config, flatten
from opd_jax.errors import UserError
from opd_jax.files import write_json
from opd_jax.fingerprints import checksum

_PACKAGES = ("opd_jax", "jax", "flax", "optax", "orbax-checkpoint", "transformers")
# Settings that may change on resuming. Models and data are compared by content, so they may move.
_FREE = (
    "steps",
    "remat",
    "attention",
    "deterministic",
    "offload",
    "mesh.",
    "checkpoint.",
    "logging.",
    "eval.",
    "batch.micro_tokens",
)
_FREE_IN_SAMPLING = ("sampling.slots", "sampling.cache_tokens", "sampling.tensor")
_FREE_IN_SERVING = ("teacher.concurrency", "teacher.timeout", "teacher.retries")
_LOCATIONS = (".model", ".path", ".teacher", ".template", ".url", ".teacher_url")


def settings_of(config: Config) -> dict[str, Any]:
    """With each mixture entry's defaults filled in."""
    return config.model_dump() | {"mixture": {name: config.sources[name].model_dump() for name in config.mixture}}


def flat_settings(record: dict[str, Any]) -> dict[str, Any]:
    """A setting that is newer than the record had its default."""
    return flatten(Config().model_dump()) | flatten({key: record[key] for key in record if key in Config.model_fields})


def experiment_settings(record: dict[str, Any]) -> dict[str, Any]:
    """Those that decide what is learnt."""
    free = _FREE + _FREE_IN_SAMPLING + _FREE_IN_SERVING
    return {
        key: value for key, value in flat_settings(record).items() if not (key.startswith(free) or is_location(key))
    }


def is_location(key: str) -> bool:
    if key.startswith("eval.named."):
        return key.endswith(".data")
    return key.startswith(("eval.data.", "references.")) or (key.endswith(_LOCATIONS) and ".options." not in key)


def versions() -> dict[str, str]:
    return {package: version(package) for package in _PACKAGES}


def check_same_experiment(run: Run, config: Config, inputs: dict[str, str]) -> None:
    """`inputs` are the fingerprints of models, data and code."""
    if not run.exists or not (run.last_step or run.metrics()):
        return
    saved = run.record
    before, now = experiment_settings(saved), experiment_settings(settings_of(config))
    elsewhere = f"choose another --workdir; to go on from its weights there, set student.model={run.path}."
    if keys := [key for key in now | before if before.get(key) != now.get(key)]:
        changes = "; ".join(f"{key} was {before.get(key)!r}, and is now {now.get(key)!r}" for key in keys)
        flags = [shlex.quote(f"--config.{key}={before[key]}") for key in keys if key in before]
        raise UserError(
            f"{run.path} holds another experiment: {changes}. "
            f"To resume it, give {' '.join(flags) or 'its own settings'}. Or {elsewhere}"
        )
    # An earlier release took fewer fingerprints.
    changed = {key: value for key, value in inputs.items() if saved["inputs"].get(key, value) != value}
    if not changed:
        return
    changes = "; ".join(f"the content of {key} has changed" for key in changed)
    if "student.model" in changed:
        remedy = f"To resume it, set student.model to what it was: {saved.get('student_was', 'the same weights')}."
    elif config.checkpoint.accept_change != (token := checksum(sorted(changed.items()))):
        remedy = f"If that is harmless, resume with --config.checkpoint.accept_change={token}."
    else:
        return
    raise UserError(f"{run.path} holds another experiment: {changes}. {remedy} Or {elsewhere}")


def write_record(run: Run, config: Config, inputs: dict[str, str], **more: Any) -> None:
    saved, step = run.record, run.last_step
    if saved.get("format_version") == 1:  # which did not note what other runs depend on
        for earlier in store.saved_steps(run.path):
            retention.mark(run.path, earlier, "needed", "An earlier release wrote it.")
    changed = [key for key, value in inputs.items() if step and saved["inputs"].get(key, value) != value]
    accepted = saved.get("accepted_changes", []) + [{"after_step": step, "input": key} for key in changed]
    record = {
        "format_version": store.FORMAT_VERSION,
        **settings_of(config),
        "id": saved["id"] if step and "id" in saved else uuid.uuid4().hex,
        "inputs": inputs,
        "accepted_changes": accepted if step else [],
        "versions": versions(),
        "commits": {
            "opd_jax": _commit(Path(__file__).parent, Path(__file__).name),
            "working folder": _commit(Path.cwd()),
        },
    }
    write_json(run.config_file, record | more)


def _commit(folder: Path, tracked: str = ".") -> str | None:
    """Of the checkout that tracks this, with -dirty if it has uncommitted changes."""
    if not shutil.which("git"):
        return None

    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", *words]  # or a killed run could leave the user's index locked
        return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout.strip()

    if not git("ls-files", tracked):
        return None
    changes = git("status", "--porcelain", "--untracked-files=no")
    commit = git("rev-parse", "--verify", "HEAD")
    return f"{commit}-dirty" if commit and changes else commit
