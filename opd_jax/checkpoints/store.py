"""Orbax: RUN/checkpoints/STEP/ holds `weights`, `optimizer`, `metadata` and perhaps `teacher` and `rollouts`."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import jax
import orbax.checkpoint as ocp

from opd_jax.checkpoints.integrity import checksums, not_finite
from opd_jax.checkpoints.writer import Items, LiteralPath, background_writer
from opd_jax.console import say
from opd_jax.errors import DivergedError, Interrupted, SharedError, TemporaryError, UserError
from opd_jax.files import is_remote, read_json, remove_folder
from opd_jax.fingerprints import checksum
from opd_jax.models.model import Weights, WeightShapes
from opd_jax.parallel import hosts

FORMAT_VERSION = 2
_ORBAX_MARK, _ORBAX_TEMPORARY = "_CHECKPOINT_METADATA", ".orbax-checkpoint-tmp"
_BYTES_AT_ONCE = 1 << 31  # on a device, of arrays that are read in one dtype and kept in another


def check_path(path: Path) -> None:
    """TensorStore takes a backslash for a slash, and keeps `.__lock` for itself. A bucket's client expands patterns."""
    if found := re.search(r"\\|\.__lock(?=/|$)" + r"|[*?\[]" * is_remote(path), str(path.resolve())):
        raise UserError(f"Checkpoints cannot be kept under {path.resolve()}. Choose a path without {found[0]}")


def _orbax_path(path: Path) -> Any:
    check_path(path)
    return LiteralPath(str(path.resolve()))


def _folders(run: Path) -> list[Path]:
    root = run / "checkpoints"
    return [path for path in root.iterdir() if path.name[:1].isdecimal() and path.is_dir()] if root.is_dir() else []


def _is_whole(folder: Path) -> bool:
    described = folder.name.isdecimal() and (folder / "metadata" / "metadata").exists()
    return described and ocp.utils.is_checkpoint_finalized(_orbax_path(folder))


def saved_steps(run: Path) -> list[int]:
    return sorted(int(folder.name) for folder in _folders(run) if _is_whole(folder))


def unfinished(run: Path) -> list[Path]:
    """What a crash left of our own writing or removing. Nothing else in checkpoints/ is ever ours to delete."""
    latest, found = max(saved_steps(run), default=0), []
    for folder in _folders(run):
        step, temporary, _ = folder.name.partition(_ORBAX_TEMPORARY)
        if not step.isdecimal() or _is_whole(folder):
            continue
        if temporary:
            found.append(folder)
        elif (folder / _ORBAX_MARK).exists():
            half_written = not ocp.utils.is_checkpoint_finalized(_orbax_path(folder))
            if half_written or (int(step) < latest and not (folder / "metadata" / "metadata").exists()):
                found.append(folder)
    return found


def in_the_way(run: Path, steps: range) -> list[Path]:
    """Folders that are not ours, where a checkpoint might have to go."""
    taken = [folder for folder in _folders(run) if folder.name.isdecimal() and int(folder.name) in steps]
    return [folder for folder in taken if folder not in unfinished(run)]


def clear_unfinished(run: Path) -> None:
    for folder in unfinished(run):
        say(f"Passing over {folder}, which was left half-written.")
        if _ORBAX_TEMPORARY in folder.name:
            remove_folder(folder)
        else:
            _remove_ours(folder)


def remove(run: Path, step: int, keep_weights: bool) -> None:
    folder = run / "checkpoints" / str(step)
    if keep_weights:
        _remove_items(folder, ["optimizer", "teacher", "rollouts"])
        return
    (folder / "metadata" / "metadata").unlink()  # first, so that what a crash leaves is not whole
    _remove_ours(folder)


def _remove_ours(folder: Path) -> None:
    """The user may have put more there, such as an export."""
    _remove_items(folder, ["optimizer", "teacher", "rollouts", "weights", "metadata"])
    for name in ("commit_success.txt", _ORBAX_MARK):
        (folder / name).unlink(missing_ok=True)
    if folder.exists() and not any(folder.iterdir()):
        remove_folder(folder)


def _remove_items(folder: Path, items: list[str]) -> None:
    for item in items:
        if (folder / item).exists():
            remove_folder(folder / item)


def read_metadata(run: Path, step: int) -> dict[str, Any]:
    metadata = read_json(run / "checkpoints" / str(step) / "metadata" / "metadata")
    version = metadata.get("format_version", 0)
    if version > FORMAT_VERSION:
        raise UserError(f"{run} has checkpoint format {version}, which needs a newer opd_jax.")
    written = metadata.pop("checksum", None)
    if (written or version != 1) and written != _checksum_of(metadata):
        raise _damaged(run, step, "its metadata")
    return metadata


def _checksum_of(metadata: dict[str, Any]) -> str:
    return checksum([json.dumps(metadata, sort_keys=True)])


def _damaged(run: Path, step: int, part: str) -> UserError:
    return UserError(f"Checkpoint {step} of {run} is damaged: {part} differs from what was written. Move it away.")


def released(arrays: Any) -> Any:
    """Frees a pytree of arrays, and returns their shapes, dtypes and shardings."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), arrays)
    jax.tree.map(lambda x: x.is_deleted() or x.delete(), arrays)
    return shapes


def restore(run: Path, step: int, item: str, targets: Any) -> Any:
    """Reads `item` into the dtypes and shardings of `targets`, whatever mesh wrote it."""
    metadata = read_metadata(run, step)
    _complete_index(run / "checkpoints" / str(step) / item)
    if metadata["format_version"] == 1:  # it has no checksums
        return _read(run, step, item, targets)
    arrays: Weights = {}
    for names in _a_few_at_a_time(targets):
        # Checked as they were saved, which for weights is float32.
        wanted = {name: targets[name].update(dtype="float32") if item == "weights" else targets[name] for name in names}
        found = _read(run, step, item, wanted)
        for name, total in checksums(found).items():
            if total != metadata["checksums"][item][name]:
                raise _damaged(run, step, f"{name} in {item}")
        arrays |= {name: array.astype(targets[name].dtype) for name, array in found.items()}
    return arrays


def _complete_index(item: Path) -> None:
    """Under a path with brackets, earlier releases wrote each host's arrays but not the index over them."""

    def complete() -> None:
        if (item / "ocdbt.process_0").exists() and not (item / "manifest.ocdbt").exists():
            with _reading(item.parent):
                ocp.PyTreeCheckpointHandler().finalize(_orbax_path(item))

    hosts.on_leader(complete)


def _a_few_at_a_time(targets: WeightShapes) -> Iterator[list[str]]:
    names, size = [], 0
    for name, target in targets.items():
        names.append(name)
        size += 4 * target.size // target.sharding.num_devices
        if size > _BYTES_AT_ONCE:
            yield names
            names, size = [], 0
    if names:
        yield names


def _read(run: Path, step: int, item: str, targets: Any) -> Any:
    placing = ocp.checkpoint_utils.construct_restore_args(targets)
    folder = run / "checkpoints" / str(step)
    with _reading(folder), ocp.PyTreeCheckpointer() as reader:
        arguments = ocp.args.PyTreeRestore(targets, placing, partial_restore=True)
        return reader.restore(_orbax_path(folder / item), args=arguments)


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax passes on whatever its storage layer raises, some as bare Exceptions
        raise TemporaryError(
            f"Cannot read checkpoint {folder.name} of {folder.parent.parent}. If it is damaged, move it away. "
            f"{error!s:.300}"
        ) from error


class Saver:
    """Writes in the background, on all hosts. Leaving the context waits for the last checkpoint."""

    def __init__(self, run: Path, tidy: Callable[[], None] = lambda: None):
        """The leader calls `tidy` whenever no write is under way."""
        self.run, self.tidy = run, tidy
        self.writer = background_writer()

    def save(self, step: int, items: dict[str, Weights], metadata: dict[str, Any]) -> None:
        self.wait()
        if names := not_finite(items["weights"]):
            raise DivergedError(f"After step {step}, {names[0]} is not finite. Lower optimizer.learning_rate.")
        sums = {item: checksums(arrays) for item, arrays in items.items()}
        metadata = json.loads(json.dumps({"format_version": FORMAT_VERSION, **metadata, "checksums": sums}))
        arguments = {item: ocp.args.StandardSave(arrays) for item, arrays in items.items() if arrays}
        described = ocp.args.JsonSave(metadata | {"checksum": _checksum_of(metadata)})
        with self._reporting():
            folder = _orbax_path(self.run / "checkpoints" / str(step))
            self.writer.save(folder, args=Items(**arguments, metadata=described))

    def check(self) -> None:
        """Raises if a save has failed."""
        with self._reporting():
            self.writer.check_for_errors()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None or all_hosts_can_go_on(error):
            self.wait()
            self.writer.close()

    def wait(self) -> None:
        """Until the last checkpoint is whole."""
        with self._reporting():
            self.writer.wait_until_finished()
        hosts.on_leader(self.tidy)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # as in `_reading`
            step = max(saved_steps(self.run), default=0)
            outlook = f"resumes after step {step}" if step else "starts again, since no step has been saved"
            raise CannotSaveError(
                f"Cannot write a checkpoint in {self.run}: {_cause(error)}. The same command {outlook}."
            ) from error


def _cause(error: Exception) -> str:
    """TensorStore's messages are long, and give the system's error as a number."""
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(code[1]))
    return "it took too long" if isinstance(error, TimeoutError) else f"{error!s:.300}"


class CannotSaveError(TemporaryError):
    """The storage failed, so trying again on the way out would only fail again."""


def all_hosts_can_go_on(error: BaseException) -> bool:
    """An error may be this host's alone, and waiting for the others would then hang."""
    if isinstance(error, Interrupted | SharedError):
        return True
    return jax.process_count() == 1 and not isinstance(error, KeyboardInterrupt | CannotSaveError)
