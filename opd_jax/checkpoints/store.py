"""Orbax checkpoints: RUN/checkpoints/STEP/ holds `weights`, `optimizer` and `metadata`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import jax
import orbax.checkpoint as ocp

from opd_jax.config import Checkpointing
from opd_jax.console import say
from opd_jax.errors import Interrupted, UserError
from opd_jax.files import read_json, remove_folder
from opd_jax.models.model import Weights
from opd_jax.parallel import hosts

FORMAT_VERSION = 1


def _orbax_path(path: Path) -> str:
    return str(path.resolve())


def _is_whole(folder: Path) -> bool:
    described = folder.name.isdecimal() and (folder / "metadata" / "metadata").exists()
    return described and ocp.utils.is_checkpoint_finalized(_orbax_path(folder))


def _folders(run: Path) -> list[Path]:
    root = run / "checkpoints"
    return [path for path in root.iterdir() if path.name[:1].isdecimal() and path.is_dir()] if root.is_dir() else []


def saved_steps(run: Path) -> list[int]:
    return sorted(int(folder.name) for folder in _folders(run) if _is_whole(folder))


def clear_unfinished(run: Path) -> None:
    for folder in _folders(run):
        if folder.name.partition(".orbax-checkpoint-tmp")[0].isdecimal() and not _is_whole(folder):
            say(f"Passing over {folder}, which was left half-written.")
            remove_folder(folder)


def read_metadata(run: Path, step: int) -> dict[str, Any]:
    metadata = read_json(run / "checkpoints" / str(step) / "metadata" / "metadata")
    if metadata["format_version"] > FORMAT_VERSION:
        raise UserError(f"{run} has checkpoint format {metadata['format_version']}, which needs a newer opd_jax.")
    return metadata


def released(arrays: Any) -> Any:
    """Frees a pytree of arrays, and returns their shapes, dtypes and shardings."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), arrays)
    jax.tree.map(lambda x: x.delete(), arrays)
    return shapes


def restore(run: Path, step: int, item: str, targets: Any) -> Any:
    """Reads `item` into the dtypes and shardings of `targets`, whatever mesh wrote it."""
    try:
        with ocp.StandardCheckpointer() as reader:
            return reader.restore(_orbax_path(run / "checkpoints" / str(step) / item), targets)
    except Exception as error:  # Orbax passes on whatever its storage layer raises, some as bare Exceptions
        raise UserError(
            f"Cannot read checkpoint {step} of {run}. If it is damaged, move it away. {error!s:.300}"
        ) from error


class Saver:
    """Writes in the background, on all hosts. Leaving the context waits for the last checkpoint."""

    def __init__(self, run: Path, settings: Checkpointing):
        self.run, self.settings = run, settings
        self.writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())

    def save(self, step: int, weights: Weights, optimizer: Any, metadata: dict[str, Any]) -> None:
        self._finish()
        items = ocp.args.Composite(
            weights=ocp.args.StandardSave(weights),
            optimizer=ocp.args.StandardSave(optimizer),
            metadata=ocp.args.JsonSave({"format_version": FORMAT_VERSION, **metadata}),
        )
        with self._reporting():
            self.writer.save(_orbax_path(self.run / "checkpoints" / str(step)), args=items)

    def check(self) -> None:
        """Raises if a save has failed."""
        with self._reporting():
            self.writer.check_for_errors()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # An error may be this host's alone, and waiting for the others would then hang.
        if kind in (None, Interrupted) or (kind is not KeyboardInterrupt and jax.process_count() == 1):
            self._finish()
            self.writer.close()

    def _finish(self) -> None:
        with self._reporting():
            self.writer.wait_until_finished()
        hosts.on_leader(self._thin_out)

    def _thin_out(self) -> None:
        """Counts only whole checkpoints, so a failed save never costs a good one."""
        every = self.settings.keep_weights_every
        for step in saved_steps(self.run)[: -self.settings.keep]:
            folder = self.run / "checkpoints" / str(step)
            if not every or step % every:
                (folder / "metadata" / "metadata").unlink()  # first, so that what a crash leaves is not whole
                remove_folder(folder)
            elif (folder / "optimizer").exists():
                remove_folder(folder / "optimizer")

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # as in `restore`
            raise UserError(
                f"Cannot write a checkpoint in {self.run}. Is the disk full? The earlier checkpoints are intact, "
                f"and the same command resumes from them. {error!s:.300}"
            ) from error
