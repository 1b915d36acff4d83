"""What a step reports: means over tokens and episodes, FLOPs, and a few texts."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from opd_jax.data.chat import Chat
from opd_jax.data.transcripts import stretches
from opd_jax.models.flops import Work, flops
from opd_jax.models.model import Model
from opd_jax.objectives.divergences import entropy, pick, top_k_overlap
from opd_jax.objectives.inputs import LossInputs
from opd_jax.objectives.vocabulary import Logits
from opd_jax.parallel.parts import Part
from opd_jax.rollouts.engine import Counters
from opd_jax.teachers.interface import Teacher
from opd_jax.training.examples import Example

PHASES = ("sample", "score", "update")
OVERLAP_K = 16
_OVERLAP_STRIDE = 32  # `top_k_overlap` costs as much as the loss, so it is taken at one token in so many
Statistics = dict[str, Array]
_RESERVED = re.compile(
    r"step|loss|grad_norm|learning_rate|skipped_updates|(student|teacher)_entropy|top_k_overlap|sampler_gap"
    r"|completion_length|stop_rate|(truncated|rollout|padding|kept|busy)_share|(reverse_kl|reward|tokens|eval)(/.*)?|tokens_per_second"
    r"|aligned_share|shared_mass|escape_penalty|lag|sampled_tokens|turns|tool_calls|tool_errors|.*_seconds|(total_)?flops.*"
)


def is_reserved(name: str) -> bool:
    """Whether a loss's own metric of that name would replace one of ours."""
    return bool(_RESERVED.fullmatch(name))


class Update(NamedTuple):
    loss: float
    grad_norm: float
    learning_rate: float
    finite: bool
    padding_share: float
    statistics: dict[tuple[int, int], dict[str, np.ndarray]]  # see `Gradient`


class Outcome(NamedTuple):
    step: int
    examples: list[Example]
    updates: list[Update]
    sampler: Counters
    seconds: dict[str, float]

    def statistics_of(self, example: Example) -> dict[str, np.ndarray]:
        """For each of its trained tokens, if this host trained on it."""
        return self.updates[example.update].statistics.get(example.key, {})


def token_statistics(without_teacher: LossInputs, inputs: LossInputs) -> Statistics:
    """Those that the teacher's scores allow. The student's own are of its whole distribution."""
    student, targets = without_teacher.student, without_teacher.targets
    statistics: dict[str, Any] = {"student_entropy": entropy(student)}
    if without_teacher.sampler_logprobs is not None:
        statistics["sampler_gap"] = jnp.abs(pick(student, targets) - without_teacher.sampler_logprobs)
    if inputs.teacher is not None or inputs.served:
        statistics["reverse_kl"] = inputs.reverse_kl
    if inputs.teacher is not None:
        statistics["teacher_entropy"] = entropy(inputs.teacher)
    if inputs.scored is not None:
        statistics["aligned_share"] = inputs.scored
        statistics |= {"shared_mass": inputs.shared_mass, "escape_penalty": inputs.escape_penalty}
    return statistics


def overlap_statistic(loss_inputs: Callable[[Logits, Any], LossInputs], logits: Logits, chunk: Any) -> Statistics:
    """NaN at the positions that it skips."""
    few = loss_inputs(*jax.tree.map(lambda x: x[::_OVERLAP_STRIDE], (logits, chunk)))
    if few.teacher is None:
        return {}
    found = top_k_overlap(few.student, few.teacher, OVERLAP_K)
    return {"top_k_overlap": jnp.full(len(logits), jnp.nan).at[::_OVERLAP_STRIDE].set(found)}


def where_measured(name: str, statistics: dict[str, np.ndarray]) -> np.ndarray:
    """The positions of an episode at which that statistic means something."""
    measured = ~np.isnan(statistics[name]) if name == "top_k_overlap" else np.ones(len(statistics[name]), bool)
    if name in ("aligned_share", "shared_mass", "escape_penalty", "student_entropy", "sampler_gap"):
        return measured
    return measured & statistics.get("aligned_share", True)  # the others need the teacher


def _weighted_sums(example: Example, statistics: dict[str, np.ndarray]) -> dict[str, tuple[float, float]]:
    """The numerator and denominator of each metric. Tokens are weighted as in the loss, to stand for uncut rollouts."""
    episode = example.episode
    weights = np.ones(episode.trained_tokens) if example.token_weights is None else example.token_weights
    sums = {}
    for name, values in statistics.items():
        at = where_measured(name, statistics)
        sums[name] = weights[at] @ values[at], weights[at].sum()
    if example.sampled:
        sums["lag"] = example.lag * len(weights), len(weights)
    else:
        sums.pop("sampler_gap", None)

    stops = weights[-1] if episode.finished else 0
    once = {"completion_length": weights.sum(), "stop_rate": stops, "truncated_share": 1 - stops}
    once |= {"rollout_share": example.sampled} | example.rewards
    if transcript := episode.transcript:
        once |= transcript.counts
        if transcript.reward is not None:
            once.setdefault("reward", transcript.reward)
    return sums | {name: (value, 1) for name, value in once.items()}


def summarise(outcome: Outcome, source_names: Sequence[str], part: Part, hooked: bool = False) -> dict[str, Any]:
    """Over all hosts, which must call it together."""
    sums: dict[str, float] = defaultdict(float)
    counts: dict[str, float] = defaultdict(float)
    tokens: dict[str, int] = defaultdict(int, tokens=0)
    for example in outcome.examples:
        if not example.mine:
            continue
        found = _weighted_sums(example, outcome.statistics_of(example))
        if hooked:
            found["kept_share"] = example.weight > 0, 1
        trained = example.episode.trained_tokens if example.weight else 0
        tokens["tokens"] += trained
        if len(source_names) > 1:
            source = source_names[example.source]
            found |= {f"{name}/{source}": found[name] for name in ("reverse_kl", "reward") if name in found}
            tokens[f"tokens/{source}"] += trained
        for name, (total, count) in found.items():
            sums[name] += float(total)
            counts[name] += float(count)
    sums, counts, tokens = _summed(sums, part), _summed(counts, part), _summed(tokens, part)
    sampled = {"sampled_tokens": sum(outcome.sampler.drawn), "busy_share": outcome.sampler.busy_share}
    return {
        "step": outcome.step,
        "loss": float(np.mean([update.loss for update in outcome.updates])),
        "grad_norm": float(np.mean([update.grad_norm for update in outcome.updates])),
        "learning_rate": outcome.updates[0].learning_rate,
        "skipped_updates": sum(not update.finite for update in outcome.updates),
        "padding_share": float(np.mean([update.padding_share for update in outcome.updates])),
        **{name: sums[name] / counts[name] for name in sums if counts[name]},
        **tokens,
        **(sampled if "lag" in sums else {}),
        **outcome.seconds,
        "tokens_per_second": tokens["tokens"] / outcome.seconds["step_seconds"],
    }


def count_flops(
    examples: list[Example],
    student: Model,
    teachers: Sequence[Teacher],
    references: Sequence[Model],
    sources: Sequence[Any],
    part: Part,
) -> dict[str, int]:
    """`flops_data` is what `opd sample` spent on writing the step's fixed text."""
    counts = {f"flops_{phase}": 0 for phase in (*PHASES, "data")}
    for _, group in itertools.groupby(examples, lambda example: example.place):
        first, *others = group
        if not first.mine:  # one host counts a row's episodes, so that their prompt counts once
            continue
        episodes = [example.episode for example in (first, *others)]
        trained = [example.episode for example in (first, *others) if example.weight]
        counts["flops_score"] += teachers[first.source].flops(trained)
        counts["flops_score"] += sum(flops(model, Work.of(trained)) for model in references)
        counts["flops_update"] += flops(student, Work.of(trained), backward=True)
        if first.sampled:
            counts["flops_sample"] += flops(student, Work.of(episodes))
        else:
            counts["flops_data"] += sources[first.source].sampling_flops(first.row)
    return _summed(counts, part)


def running_totals(metrics: dict[str, Any], totals: dict[str, int], data_set_flops: int) -> dict[str, int]:
    """A data set is paid for once, however many epochs read it, and is not part of `total_flops`."""
    totals = {
        f"total_flops_{part}": totals.get(f"total_flops_{part}", 0) + metrics[f"flops_{part}"]
        for part in (*PHASES, "data")
    }
    totals["total_flops_data"] = min(totals["total_flops_data"], data_set_flops)
    return totals | {"total_flops": sum(totals[f"total_flops_{phase}"] for phase in PHASES)}


def sample_texts(outcome: Outcome, source_names: Sequence[str], chat: Chat, count: int) -> list[dict[str, Any]]:
    """The first episode of this host's first few rows, as the student saw it."""
    samples = []
    for example in [example for example in outcome.examples if example.mine and example.sample == 0][:count]:
        sample = {
            "source": source_names[example.source],
            "prompt": chat.decode(example.episode.prompt),
            "completion": chat.decode(example.episode.completion),
            "sampled": example.sampled,
            "finished": example.episode.finished,
        }
        if example.episode.transcript:
            pieces = stretches(example.episode)
            sample["pieces"] = [{"text": chat.decode(ids), "environment": not written} for written, ids in pieces]
        statistics = outcome.statistics_of(example)
        if "reverse_kl" in statistics and (at := where_measured("reverse_kl", statistics)).any():
            sample["reverse_kl"] = float(statistics["reverse_kl"][at].mean())
        samples.append(sample | example.rewards)
    return samples


def _summed(values: Mapping[str, Any], part: Part) -> dict[str, Any]:
    sums: dict[str, Any] = defaultdict(int)
    for each in part.gather(values):
        for name, value in each.items():
            sums[name] += value
    return sums
