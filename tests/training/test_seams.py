"""What a loss may read about a token, references, the hook and the budget: each from the user's own file."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import opd_jax
from opd_jax.checkpoints.run import Run
from opd_jax.errors import UserError
from opd_jax.objectives.objective import Objective
from tests.helpers import plain, tiny
from tests.runs.test_processes import LINEAR, assert_runs_agree, launch, statuses, training  # noqa: F401

IDEAS = tiny.HELPERS / "ideas.py"


def divergences(ours, theirs, episode, teacher_prompt=None):
    p = np.asarray(plain.merged(plain.logprobs(ours, episode.prompt, episode.completion)))
    prompt = episode.prompt if teacher_prompt is None else teacher_prompt
    return (np.exp(p) * (p - np.asarray(plain.merged(plain.logprobs(theirs, prompt, episode.completion))))).sum(1)


@pytest.fixture(scope="module")
def everything(eager, teacher, student, prompts):
    return {
        **{"student.model": eager, "teacher.model": teacher, "references.base": student},
        **{"mixture.a.path": prompts, "mixture.b.path": prompts, "sampling.max_new_tokens": 12},
        **{"loss.name": f"{IDEAS}:reads_everything", "loss.discount": 0.5, "reward.name": f"{IDEAS}:odd_length"},
    }


def test_all_that_a_loss_reads_equals_a_plain_computation(everything, eager, teacher, student):
    stepper = tiny.Stepper("distill", everything)
    _, examples = stepper(3)
    ours, theirs, base = map(tiny.weights_of, (eager, teacher, student))
    lengths = np.array([len(example.episode.completion) for example in examples])
    assert len(set(lengths)) > 3
    for index, (example, found) in enumerate(zip(examples, stepper.statistics, strict=True)):
        kl, position = divergences(ours, theirs, example.episode), np.arange(lengths[index])
        past = np.cumsum(kl) - kl
        others = [n for other, n in enumerate(lengths) if other != index and examples[other].source == example.source]
        horizon = [np.mean([1 - 0.5 ** (n - t - 1) for n in others if n > t] or [0]) for t in position]
        expected = {
            "position": position,
            "step_seen": 3,
            "source": example.source,
            "own_reward": lengths[index] % 2,
            "group_reward": np.mean(lengths[index // 4 * 4 :][:4] % 2),
            "past": past,
            "mean_of_past": past.mean(),
            "baseline": horizon * past / np.maximum(position, 1),
            "to_base": divergences(ours, base, example.episode),
        }
        for name, values in expected.items():
            np.testing.assert_allclose(
                found[name], np.broadcast_to(values, len(kl)), rtol=1e-4, atol=1e-5, err_msg=name
            )
    assert {example.source for example in examples} == {0, 1}


def test_a_loss_pays_only_for_what_it_reads():
    needs = Objective.of("reverse_kl").needs
    assert (needs.facts, needs.passes, needs.references) == ([], (), ())
    assert len(Objective.of("reverse_kl", discount=0.5).needs.passes) == 1
    nested = Objective.of(f"{IDEAS}:reads_everything", discount=0.5, rewarded=True, references=["base"]).needs.passes
    assert [[span for _, span in each] for each in nested] == [["past", "past", "future"], ["mean"]]


@pytest.mark.slow
def test_a_reference_shares_weights_and_is_counted(distill, student, teacher):
    settings = distill | {"loss.name": f"{IDEAS}:to_two_references", "lora.rank": 2}
    stepper = tiny.Stepper("distill", settings | {"references.base": student, "references.other": teacher})
    base, other = stepper.step.references.values()
    assert base.frozen is stepper.state.student.frozen
    assert other.frozen is stepper.step.teachers[0].model.frozen
    metrics, _ = stepper(1)
    assert metrics["to_base"] == pytest.approx(0, abs=1e-6)
    assert metrics["to_other"] == pytest.approx(metrics["reverse_kl"], rel=1e-5)
    assert metrics["flops_score"] == 3 * tiny.Stepper("distill", distill | {"lora.rank": 2})(1)[0]["flops_score"]


def test_the_plan_counts_references_once_each(distill, student, teacher, eager):
    def plan(**references):
        named = {f"references.{name}": model for name, model in references.items()}
        loss = {"loss.name": f"{IDEAS}:to_two_references"} if references else {}
        return opd_jax.plan(opd_jax.load_config("distill", distill | {"lora.rank": 2} | loss | named), "h100:1")

    without, shared, apart = plan(), plan(base=student, other=teacher), plan(base=eager, other=eager)
    assert without.resident["teacher"] == shared.resident["teacher"] == apart.resident["teacher"] / 2
    assert shared.flops["score"] == 3 * without.flops["score"]
    assert shared.seconds["score"] > without.seconds["score"]


@pytest.mark.parametrize("normalise", ["token", "sequence"])
def test_a_hook_weighs_drops_and_briefs(distill, eager, teacher, normalise):
    settings = {"student.model": eager, "loss.name": "reverse_kl", "batch.hook": f"{IDEAS}:by_order"}
    stepper = tiny.Stepper("distill", distill | settings | {"loss.normalise": normalise, "teacher.system_prompt": "S"})
    metrics, examples = stepper(2)
    chat, ours, theirs = stepper.setup.models.chat, tiny.weights_of(eager), tiny.weights_of(teacher)
    sums, lengths = [], []
    for example in (example for example in examples if example.sample):
        row = stepper.setup.sources[0].row(example.row).values
        system = f"S\n\n{row['answer']} at 2" if example.sample == 3 else "S"
        (prompt,) = chat.prompts([tiny.conversation(row["prompt"], system=system)])
        sums.append(example.sample * divergences(ours, theirs, example.episode, prompt).sum())
        lengths.append(len(example.episode.completion))
    expected = sum(sums) / sum(lengths) if normalise == "token" else np.mean(np.divide(sums, lengths))
    assert metrics["loss"] == pytest.approx(expected, rel=1e-4)
    assert (metrics["kept_share"], metrics["tokens"]) == (0.75, sum(lengths))


def test_a_step_whose_rollouts_are_all_dropped_changes_nothing(distill, student, tmp_path):
    run = tiny.train("distill", tmp_path, distill | {"batch.hook": f"{IDEAS}:drops_all", "optimizer.weight_decay": 0.5})
    assert [(line["tokens"], line["skipped_updates"], line["flops_update"]) for line in run.metrics()] == [
        (0, 0, 0)
    ] * 2
    jax.tree.map(np.testing.assert_array_equal, tiny.weights_of(run.path), tiny.weights_of(student))


def test_a_budget_follows_the_step_and_compiles_nothing(distill, caplog):
    settings = {"sampling.budget": f"{IDEAS}:growing", "sampling.max_new_tokens": 30, "batch.micro_tokens": 256}
    stepper = tiny.Stepper("distill", distill | settings | {"batch.prompts": 2})
    stepper(1)
    with jax.log_compiles():
        longest = [max(len(each.episode.completion) for each in stepper(step)[1]) for step in (2, 3, 4, 6)]
    assert longest == [4, 9, 16, 30]
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch.hook": "{}:edits_text"}, "may only set weight and teacher_context"),
        ({"batch.hook": "{}:returns_some"}, "may only set weight and teacher_context"),
        ({"batch.hook": "{}:misspells"}, "wieght"),
        ({"batch.hook": "{}:negative"}, "at least 0, not -1"),
        ({"batch.hook": "{}:says_too_much"}, "do not fit the teacher's context of 512"),
        ({"batch.hook": "{}:by_order", "batch.rollout_share": 0, "loss.name": "jsd"}, "batch.hook=.* means nothing"),
        ({"sampling.budget": "{}:nothing"}, "at least 1, not 0"),
        ({"sampling.budget": "growing"}, "Name your own as FILE.py:NAME"),
        ({"loss.name": "{}:to_two_references"}, "--config.references.base=MODEL"),
        ({"loss.name": "{}:by_reward"}, "reads tokens.reward, which this run does not have"),
        ({"references.spare": "anything"}, "never reads it"),
    ],
)
def test_mistakes_are_named(distill, settings, message):
    settings = {key: value.format(IDEAS) if isinstance(value, str) else value for key, value in settings.items()}
    with pytest.raises(UserError, match=message):
        tiny.Stepper("distill", distill | settings)(1)


def test_later_updates_take_their_advantage_from_the_current_student(distill, student, teacher):
    stepper = tiny.Stepper("distill", distill | {"optimizer.updates_per_batch": 2, "optimizer.learning_rate": 0.05})
    step, state = stepper.step, stepper.state
    examples = step.sample(state, 1).examples
    state, _ = step.update(state, step.gradient(state, examples, 1), 1)
    losses, theirs = [], tiny.weights_of(teacher)
    for episode in (example.episode for example in examples if example.update == 1):
        at = (
            np.arange(len(episode.completion)),
            np.where(episode.completion == 257, 256, np.minimum(episode.completion, 256) + (episode.completion > 255)),
        )
        p, q = (
            plain.merged(plain.logprobs(each, episode.prompt, episode.completion))[at]
            for each in (state.student.weights, theirs)
        )
        losses.append(np.exp(p - episode.sampler_logprobs) * (p - q))
    assert step.gradient(state, examples, 1, update=1).loss == pytest.approx(np.concatenate(losses).mean(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reverse_kl", "sampled_reverse_kl"])
def test_the_baseline_cuts_the_variance_of_a_discount(distill, name):
    settings = tiny.SMALL | distill | {"loss.name": name, "loss.discount": 0.9, "sampling.max_new_tokens": 64}
    centred, plain_sum = (
        opd_jax.gradient_variance(opd_jax.load_config("distill", settings | more)).variance
        for more in ({}, {"loss.options.centre_future": False})
    )
    print(name, centred, plain_sum)
    assert centred < plain_sum / (5 if name == "reverse_kl" else 2)


@pytest.mark.slow
def test_every_seam_resumes_bit_for_bit_and_is_the_same_on_two_hosts(everything, launch, tmp_path):  # noqa: F811
    ideas = Path(shutil.copy(IDEAS, tmp_path))
    settings = (
        everything | LINEAR | {"batch.hook": f"{ideas}:by_order", "sampling.budget": f"{IDEAS}:growing", "steps": 3}
    )
    hosts = launch(*training(tmp_path / "hosts", settings | {"batch.micro_tokens": 64}), hosts=2)
    whole = tiny.train("distill", tmp_path / "whole", settings)
    tiny.train("distill", tmp_path / "resumed", settings | {"steps": 2})
    tiny.train("distill", tmp_path / "resumed", settings)
    assert tiny.without_times(Run(tmp_path / "resumed").metrics()) == tiny.without_times(whole.metrics())
    assert statuses(hosts) == [0, 0]
    assert_runs_agree(tmp_path / "hosts", whole.path)

    with pytest.raises(UserError, match="the reference base has changed"):
        tiny.train("distill", whole.path, settings | {"references.base": settings["teacher.model"]})
    ideas.write_text(ideas.read_text() + "\nEDITED = True\n")
    with pytest.raises(UserError, match="the code of the hook has changed"):
        tiny.train("distill", whole.path, settings)
