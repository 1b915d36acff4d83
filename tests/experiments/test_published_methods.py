"""Each published method, run by the flags in its docstring, against its formula in NumPy."""

import functools
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest

from opd_jax.checkpoints.run import Run
from opd_jax.cli import main
from opd_jax.training.rewards import HookRollout
from tests.helpers import plain, tiny

ROOT = Path(__file__).parents[2]
METHODS = {file.stem: file for file in (ROOT / "experiments/methods").glob("*.py")}
PAGE = (ROOT / "docs/published.md").read_text()
SHOWN = ["exopd", "sdpo"]

# A random model solves nothing, so this grades by chance. Every rollout of an even answer is wrong.
REWARD = """
def by_chance(response, row):
    return int(row["answer"]) % 2 * (sum(response.encode()) % 2)
"""


@pytest.fixture(autouse=True)
def in_the_root(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.fixture(scope="module")
def graded(tmp_path_factory):
    file = tmp_path_factory.mktemp("reward") / "reward.py"
    file.write_text(REWARD)
    return {"reward.name": f"{file}:by_chance", "batch.prompts": 10}


weights_of = functools.cache(tiny.weights_of)


def flags_in(text):
    return dict(re.findall(r"--config\.([\w.]+)=(\S+)", text))


def stepper_of(method, settings, **changes):
    settings = {key: value for key, value in settings.items() if key != "loss.name"}
    return tiny.Stepper("distill", settings | flags_in(METHODS[method].read_text()) | changes)


def logprobs(weights, prompt, episode):
    return np.asarray(plain.merged(plain.logprobs(weights, prompt, episode.completion)), float)


def chosen(distributions, episode):
    """The sampled tokens' columns of `plain.merged`."""
    ids = episode.completion
    return distributions[np.arange(len(ids)), np.select([ids < 256, ids == tiny.TURN_START], [ids, 256], 257)]


def scored(model, episode):
    return chosen(logprobs(weights_of(model), episode.prompt, episode), episode)


def kl(p, q):
    return (np.exp(p) * (p - q)).sum(-1)


def sampled_loss(episode, advantages):
    return lambda ours: -np.exp(chosen(ours, episode) - episode.sampler_logprobs) * advantages


def mean_loss(weights, losses):
    """`losses` pairs each episode with a function from the student's distributions to its tokens' losses."""
    return np.concatenate([loss(logprobs(weights, episode.prompt, episode)) for episode, loss in losses]).mean()


def assert_step_follows(stepper, examples, losses, number=1):
    """The loss is equal, and so is its slope along the step's gradient, by central differences."""
    gradient = stepper.step.gradient(stepper.state, examples, number)
    weights = {name: np.asarray(each) for name, each in stepper.state.student.weights.items()}
    assert gradient.loss == pytest.approx(mean_loss(weights, losses), rel=1e-4)

    values = {name: np.asarray(each) for name, each in gradient.values.items()}
    norm, distance = np.sqrt(sum((each**2).sum() for each in values.values())), 3e-3
    above, below = (
        mean_loss({name: weights[name] + sign * distance * values[name] / norm for name in weights}, losses)
        for sign in (1, -1)
    )
    assert norm == pytest.approx((above - below) / (2 * distance), rel=5e-3)
    return gradient


def run_the_pages_command(method, replacements, settings, workdir):
    (command,) = (each for each in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL) if f"runs/{method} " in each)
    for name, value in (replacements | {f"runs/{method}": workdir, "\\\n": ""}).items():
        command = command.replace(name, str(value))
    assert main([*shlex.split(command)[1:], *tiny.flags(settings)]) == 0
    return Run(workdir).metrics()


@pytest.mark.slow
def test_exopd_extrapolates_from_the_reference(distill, student, teacher, tmp_path):
    base = tiny.write_model(tmp_path / "base", seed=2)
    stepper = stepper_of("exopd", distill, **{"references.base": base})
    examples = stepper.step.sample(stepper.state, 1).examples

    def losses_with(reference):
        for episode in (example.episode for example in examples):
            ours, theirs, start = (scored(model, episode) for model in (student, teacher, reference))
            yield episode, sampled_loss(episode, 1.25 * (theirs - start) - (ours - start))

    assert_step_follows(stepper, examples, list(losses_with(base)))

    # The page's command draws the same rollouts, and its reference is the student.
    names = {"STUDENT": student, "TEACHER": teacher, "problems.jsonl": distill["data.path"]}
    first, _ = run_the_pages_command("exopd", names, {}, tmp_path / "run")
    assert first["loss"] == pytest.approx(mean_loss(weights_of(student), losses_with(student)), rel=1e-4)


@pytest.mark.slow
def test_only_wrong_rollouts_are_distilled_even_if_the_whole_group_is_wrong(distill, student, teacher, graded):
    stepper = stepper_of("wrong_only", distill, **graded)
    examples = stepper.step.sample(stepper.state, 1).examples

    def losses_of(examples):
        for example in examples:
            advantages = scored(teacher, example.episode) - scored(student, example.episode)
            yield example.episode, sampled_loss(example.episode, 0 if example.rewards["reward"] else advantages)

    assert any(0 < example.group_reward < 1 for example in examples)
    assert_step_follows(stepper, examples, list(losses_of(examples)))

    all_wrong = [example for example in examples if example.group_reward == 0][:4]
    gradient = assert_step_follows(stepper, all_wrong, list(losses_of(all_wrong)))
    assert all(np.any(each) for each in gradient.values.values())


@pytest.mark.slow
def test_in_sdpo_the_teacher_reads_a_correct_sibling(teacher, prompts, graded, tmp_path):
    stepper = stepper_of("sdpo", {"student.model": teacher, "data.path": prompts}, **graded)
    examples = stepper.step.sample(stepper.state, 1).examples
    chat, rows = tiny.chat_of(teacher), tiny.read_lines(prompts)

    def top_100_jsd(theirs):
        order = np.argsort(-theirs)

        def bucketed(distributions):
            ranked = np.take_along_axis(distributions, order, -1)
            return np.column_stack([ranked[:, :100], np.logaddexp.reduce(ranked[:, 100:], -1)])

        def loss(ours):
            p, q = bucketed(ours), bucketed(theirs)
            mixture = np.logaddexp(p, q) - np.log(2)
            return (kl(p, mixture) + kl(q, mixture)) / 2

        return loss

    losses = []
    for example in examples:
        siblings = [each for each in examples if each.place == example.place and each.sample != example.sample]
        if answers := [chat.reply(each.episode) for each in siblings if each.rewards["reward"]]:
            system = f"A correct answer to the user's question:\n\n{answers[0]}"
            (prompt,) = chat.prompts([tiny.conversation(rows[example.row]["prompt"], system=system)])
            losses.append((example.episode, top_100_jsd(logprobs(weights_of(teacher), prompt, example.episode))))
    assert 0 < len(losses) < len(examples)
    gradient = assert_step_follows(stepper, examples, losses)

    first, _ = run_the_pages_command("sdpo", {"STUDENT": teacher, "problems.jsonl": prompts}, graded, tmp_path / "run")
    assert (first["loss"], first["kept_share"]) == pytest.approx((gradient.loss, len(losses) / len(examples)))


@pytest.mark.slow
def test_sdpo_changes_nothing_if_no_rollout_is_correct(teacher, prompts, tmp_path):
    metrics = run_the_pages_command("sdpo", {"STUDENT": teacher, "problems.jsonl": prompts}, {}, tmp_path / "run")
    assert [(line["reward"], line["kept_share"]) for line in metrics] == [(0, 0), (0, 0)]
    np.testing.assert_equal(tiny.real_weights_of(tmp_path / "run"), tiny.real_weights_of(teacher))


@pytest.mark.parametrize("thinking", ["", "<think>\nHm.\n</think>\n\n", "The template opened it.</think>"])
def test_sdpo_shows_no_thinking_and_no_rollout_its_own_answer(thinking):
    right, wrong = HookRollout({}, f"{thinking}It is 4.", True, 4, 1.0), HookRollout({}, "5", True, 1, 0.0)
    runpy.run_path(METHODS["sdpo"])["show_a_correct_sibling"]([right, wrong], 1)
    assert (right.weight, right.teacher_context) == (0, None)
    assert (wrong.weight, wrong.teacher_context) == (1, "A correct answer to the user's question:\n\nIt is 4.")


@pytest.mark.slow
def test_iw_opd_weighs_a_token_by_the_drift_still_ahead(distill, student, teacher):
    stepper = stepper_of("iw_opd", distill, **{"sampling.max_new_tokens": 48})
    examples = stepper.step.sample(stepper.state, 1).examples
    assert len({example.episode.trained_tokens for example in examples}) > 1

    losses, weights = [], {}
    for example in examples:
        advantages = scored(teacher, example.episode) - scored(student, example.episode)
        ahead = np.abs(advantages)[::-1].cumsum()[::-1]
        weights[example.key] = 1 + 0.5 * ahead / ahead[0]
        losses.append((example.episode, sampled_loss(example.episode, weights[example.key] * advantages)))
    gradient = assert_step_follows(stepper, examples, losses)
    for key, expected in weights.items():
        np.testing.assert_allclose(gradient.statistics[key]["drift_weight"], expected, rtol=1e-4)


@pytest.mark.slow
def test_the_prefix_grows_up_to_the_length_limit(distill, student, teacher):
    stepper = stepper_of("growing_prefix", distill, **{"sampling.max_new_tokens": 264})
    for number, limit in [(1, 1), (2, 257), (3, 264)]:
        examples = stepper.step.sample(stepper.state, number).examples
        episodes = [example.episode for example in examples]
        assert {len(episode.completion) for episode in episodes if not episode.finished} == {limit}
        assert max(len(episode.completion) for episode in episodes) == limit
        losses = [(each, sampled_loss(each, scored(teacher, each) - scored(student, each))) for each in episodes]
        assert_step_follows(stepper, examples, losses, number)


@pytest.mark.slow
def test_the_forward_kl_gives_way_to_the_reverse_kl(distill, teacher):
    stepper = stepper_of("forward_then_reverse", distill)

    def divergence(episode, forward):
        theirs = logprobs(weights_of(teacher), episode.prompt, episode)
        return lambda ours: kl(theirs, ours) if forward else kl(ours, theirs)

    for number, forward in [(50, True), (51, False)]:
        examples = stepper.step.sample(stepper.state, number).examples
        losses = [(example.episode, divergence(example.episode, forward)) for example in examples]
        assert_step_follows(stepper, examples, losses, number)


@pytest.mark.parametrize("method", sorted(METHODS))
def test_a_method_is_short_cited_and_listed(method):
    code = METHODS[method].read_text()
    assert len(code.splitlines()) < 40
    (row,) = (line for line in PAGE.splitlines() if f"(../experiments/methods/{method}.py)" in line)
    assert re.search(r"arXiv \d{4}\.\d{5}", code)[0] in row


def test_the_page_shows_the_files_and_their_flags():
    files = [METHODS[method].read_text() for method in SHOWN]
    assert re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) == files
    for code, command in zip(files, re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL), strict=True):
        assert flags_in(code.replace("BASE", "STUDENT")).items() <= flags_in(command).items()
