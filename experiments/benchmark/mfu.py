"""Times scoring and the update on one packed micro-batch, as a share of the chips' peak bfloat16 rate (MFU).

Only the FLOPs that the method needs are counted: no padding, no rematerialisation, and each prompt once.
On a GPU, the estimate of hlo_time.py is printed beside each time.
"""

import argparse
import timeit

import jax
import numpy as np
from hlo_time import describe
from random_models import MODELS, random_model, with_layers

from opd_jax.data.batch import Episode
from opd_jax.models.architecture import Lora
from opd_jax.models.feed import micro_batches
from opd_jax.models.flops import Work, flops
from opd_jax.models.initialise import add_adapter
from opd_jax.models.model import Model, working_copy
from opd_jax.objectives.objective import Objective
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.parallel.chips import this_chip
from opd_jax.parallel.devices import divide_up, platform, tiles
from opd_jax.parallel.mesh import row_shards
from opd_jax.parallel.storage import from_storage
from opd_jax.teachers.local import forward, score_batch
from opd_jax.training.gradient import accumulate_gradients, zero_gradients

REPEATS = 5


def trainable(model: Model, rank: int) -> Model:
    if rank:
        return add_adapter(model, Lora(rank, 1, model.architecture.matrices), seed=0)
    return model.without_weights().with_weights(
        {name: from_storage(x).astype("float32") for name, x in model.weights.items()}
    )


def random_episodes(count: int, columns: int) -> list[Episode]:
    """An eighth of each is a prompt of its own."""
    rows = np.random.default_rng(0).integers(0, 1000, (count, columns + 1), np.int32)
    return [Episode(*np.split(row, [columns // 8]), finished=False) for row in rows]


def report(teacher: Model, student: Model, length: int, per_row: int, remat: bool) -> None:
    episodes = random_episodes(per_row * row_shards(teacher.mesh), length // per_row)
    (micro_batch,) = micro_batches(episodes, [student, teacher], tokens=length)
    batch, rows = micro_batch.on_devices, teacher.architecture.vocab_rows
    objective, vocabulary = Objective.of("reverse_kl"), Vocabulary(rows - 1, rows, (0, 1))
    scores, gradients, student = score_batch(teacher, batch), zero_gradients(student), working_copy(student)
    traced = {
        "score": forward.trace(teacher, batch.teacher_inputs),
        "update": accumulate_gradients.trace(gradients, student, batch, scores, objective, vocabulary, remat=remat),
    }

    def score() -> None:
        jax.block_until_ready(score_batch(teacher, batch))

    def update() -> None:
        nonlocal gradients
        gradients, _ = accumulate_gradients(gradients, student, batch, scores, objective, vocabulary, remat=remat)
        jax.block_until_ready(gradients)

    work = Work.of(episodes)
    scoring = flops(teacher, work._replace(outputs=0))
    teachers_head = flops(teacher, work) - scoring  # it runs in the update
    peak = this_chip().flops * teacher.mesh.size
    for phase, count in ((score, scoring), (update, flops(student, work, backward=True) + teachers_head)):
        seconds = min(timeit.repeat(phase, number=1, repeat=REPEATS))  # the first compiles
        print(
            f"  {phase.__name__}, rows of {per_row} x {length // per_row:,} tokens: {1e3 * seconds:,.1f} ms "
            f"against a floor of {1e3 * count / peak:,.1f}, "
            f"{work.tokens / seconds:,.0f} tokens/s, {count / seconds / 1e12:.3g} TFLOP/s, "
            f"MFU {count / seconds / peak:.1%}" + ", by cuDNN" * (batch.inputs.offsets is not None)
        )
        if platform() == "gpu":
            text = traced[phase.__name__].lower().compile().as_text()
            print(f"    estimated, without attention and experts: {describe(text, divide_up(length, tiles().head))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="8B", help="the student")
    parser.add_argument("--teacher", choices=MODELS, help="by default, the same")
    parser.add_argument("--layers", type=int, default=0, help="of both; by default, all")
    parser.add_argument("--rank", type=int, default=32, help="of LoRA; 0 is full fine-tuning")
    parser.add_argument("--tokens", type=int, default=0, help="in each row; by default, what suits the device")
    parser.add_argument("--remat", action="store_true")
    arguments = parser.parse_args()
    base = random_model(with_layers(MODELS[arguments.model], arguments.layers))
    teacher = random_model(with_layers(MODELS[arguments.teacher], arguments.layers)) if arguments.teacher else base
    student = trainable(base, arguments.rank)
    print(
        f"{arguments.model}, {f'LoRA of rank {arguments.rank}' if arguments.rank else 'full fine-tuning'}, "
        f"{teacher.kernels.attention} attention, on {teacher.mesh.size} x {jax.devices()[0].device_kind} "
        f"taken to peak at {this_chip().flops / 1e12:g} TFLOP/s:"
    )
    for per_row in (1, 4):
        report(teacher, student, arguments.tokens or tiles().micro_batch, per_row, arguments.remat)


if __name__ == "__main__":
    main()
