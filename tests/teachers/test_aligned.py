"""Training, scoring and evaluating with a teacher that has another tokenizer."""

import json
import shutil
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import opd_jax
from opd_jax.checkpoints.run import Run
from opd_jax.errors import UserError
from opd_jax.objectives.inputs import LossInputs
from opd_jax.objectives.objective import Objective
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.teachers.aligned import AlignedScores, AlignedTeacher, Positions, Tables
from opd_jax.teachers.alignment import Aligner
from opd_jax.teachers.interface import Softmax
from tests.helpers import plain, tiny
from tests.runs.test_processes import launch, statuses, training  # noqa: F401

TEMPLATE = "{% for message in messages %}[{{ message.content }}]{% endfor %}{% if add_generation_prompt %}>{% endif %}"


def edit_tokenizer(folder, edit):
    description = json.loads((folder / "tokenizer.json").read_text())
    edit(description["model"])
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return folder


def with_pair(folder, pair):
    """The token of a rare byte becomes one for two letters."""

    def edit(model):
        model["vocab"][pair] = model["vocab"].pop("ÿ")
        model["merges"] = [list(pair)]

    return edit_tokenizer(folder, edit)


@pytest.fixture(scope="module")
def folders(tmp_path_factory, teacher):
    root, order = tmp_path_factory.mktemp("aligned"), np.random.default_rng(0).permutation(256)

    def permute_rows(tensors):
        tensors["model.embed_tokens.weight"][order] = tensors["model.embed_tokens.weight"][:256].copy()

    def permute_ids(model):
        model["vocab"] = {token: int(order[index]) for token, index in model["vocab"].items()}

    permuted = edit_tokenizer(tiny.edit_weights(shutil.copytree(teacher, root / "permuted"), permute_rows), permute_ids)
    return {
        "chatty": tiny.write_model(root / "chatty", 0, {"eos": "<|endoftext|>"}),
        "permuted": permuted,
        "ab": with_pair(tiny.write_model(root / "ab", 0, eos_token_id=256), "ab"),
        "cd": with_pair(tiny.write_model(root / "cd", 1, {"template": TEMPLATE}, eos_token_id=256), "cd"),
    }


def assert_same_steps(ours, reference):
    for number in (1, 2):
        (found, _), (expected, _) = ours(number), reference(number)
        assert found["aligned_share"] == 1
        for name in ("loss", "grad_norm", "reverse_kl", "teacher_entropy", "tokens"):
            assert found[name] == pytest.approx(expected[name], rel=1e-4)


def test_equal_tokenizers_give_the_ordinary_loss(distill):
    ours, reference = tiny.Stepper("distill", distill), tiny.Stepper("distill", distill)
    chat, model = ours.setup.models.chat, ours.step.teachers[0].model
    ours.step = replace(ours.step, teachers=[AlignedTeacher(model, Aligner(chat, chat, 512), reads_targets=True)])
    assert_same_steps(ours, reference)


@pytest.mark.parametrize(
    "more",
    [
        {"teacher.system_prompt": "Be brief.", "teacher.context_column": "answer"},
        pytest.param({"loss.name": "jsd", "loss.top_k": 9, "sampling.temperature": 0.7}, marks=pytest.mark.slow),
    ],
)
def test_a_permuted_vocabulary_gives_the_same_loss(distill, folders, more):
    settings = distill | {"student.model": folders["chatty"]} | more
    ours = tiny.Stepper("distill", settings | {"teacher.model": folders["permuted"]})
    assert_same_steps(ours, tiny.Stepper("distill", settings))


def reference_kl(folders, prompts, reply):
    """At each of the student's tokens, or None. Only the student has a token ab, and only the teacher cd."""
    chats = [tiny.chat_of(folders[name]) for name in ("ab", "cd")]
    shared = [token for token in range(258) if token != chats[0].encode("ab")[0]]
    by_start = []
    for name, chat, prompt in zip(("ab", "cd"), chats, prompts, strict=True):
        ids = chat.encode(reply).tolist()
        logprobs = plain.merged(plain.logprobs(tiny.weights_of(folders[name]), chat.encode(prompt), [*ids, 0]))
        starts = [len(chat.decode(ids[:count])) for count in range(len(ids) + 1)]
        by_start.append(dict(zip(starts, log_softmax(np.asarray(logprobs)[:, shared], -1), strict=True)))
    ours, theirs = by_start
    return [float(np.exp(p) @ (p - theirs[at])) if at in theirs else None for at, p in ours.items()]


def test_score_equals_a_plain_computation_and_the_view_shows_what_is_unscored(folders):
    data = [{"prompt": "Q", "completion": "xabcdy"}]
    (row,) = opd_jax.score(folders["ab"], folders["cd"], data, dtype="float32")
    expected = reference_kl(folders, ["<|im_start|>uQ<|im_end|>\n<|im_start|>a", "[Q]>"], "xabcdy")
    assert row["reverse_kl"] == pytest.approx(expected, abs=1e-4)
    assert [text for text, value in zip(row["tokens"], row["penalty"], strict=True) if value is None] == ["ab", "d"]
    assert row["aligned_share"] == pytest.approx(5 / 6)
    assert [len(top) for top in row["teacher_top"]] == [5, 5, 5, 0, 5, 5]
    view = opd_jax.TokenView(json.loads(json.dumps([row], allow_nan=False)))
    assert [span.text for span in view.answers[0].spans if span.strength is None] == ["ab", "d"]
    assert "over 5 tokens, 1 not aligned" in view.html()
    assert view.html().count("background-color:#8888884d") == 3
    view.print()
    view.figure()


@pytest.mark.slow
def test_training_equals_a_plain_computation_also_where_the_teacher_needs_longer_rows(folders, tmp_path):
    replies = ["cd" + "ab" * 75 + "x", "cdcdz"]
    data = tiny.write_rows(
        tmp_path / "turns.jsonl", [{"messages": tiny.conversation("Q", replies[0], "R", replies[1])}]
    )
    settings = {"student.model": folders["ab"], "teacher.model": folders["cd"], "data.path": data}
    metrics, _ = tiny.Stepper("distill", settings | {"batch.rollout_share": 0, "batch.prompts": 1})(1)
    first = "<|im_start|>uQ<|im_end|>\n<|im_start|>a"
    second = f"{first}{replies[0]}<|im_end|>\n<|im_start|>uR<|im_end|>\n<|im_start|>a"
    expected = reference_kl(folders, [first, "[Q]>"], replies[0])
    expected += reference_kl(folders, [second, f"[Q][{replies[0]}][R]>"], replies[1])
    known = [value for value in expected if value is not None]
    assert metrics["loss"] - metrics["escape_penalty"] == pytest.approx(sum(known) / len(expected), rel=1e-4)
    assert metrics["reverse_kl"] == pytest.approx(np.mean(known), rel=1e-4)
    assert metrics["aligned_share"] == pytest.approx(len(known) / len(expected))


@pytest.mark.parametrize("name", ["reverse_kl", "forward_kl", "jsd", "sampled_reverse_kl"])
def test_moving_mass_off_the_shared_tokens_gains_nothing_and_is_paid_for(name):
    """Each model has two tokens of its own, and the teacher likes its own. It begins the student's with its token 3."""
    vocabulary, shared = Vocabulary(6, 6, (0,)), jnp.array([0, 2, 1, 3, -1, -1])
    teacher, start = jnp.array([0.3, -1.0, 0.5, 0.0, 2.0, 1.0]), jnp.array([1.0, 0.2, -0.4, 0.6, -2.0, -3.0])
    scores = AlignedScores(None, None, Tables(shared, shared.at[4:].set(3), jnp.arange(6)), vocabulary)
    chunk = jnp.tile(teacher, (4, 1)), Positions(jnp.ones(4, bool), jnp.ones(4, bool), jnp.zeros((4, 2, 2), int))
    softmax, objective = Softmax("float32", vocabulary, 1.0), Objective.of(name)

    def expected_loss(logits):
        """Over the shared tokens that the student could draw; and the penalty."""
        student = jnp.tile(jax.nn.log_softmax(logits), (4, 1))
        drawn = jax.lax.stop_gradient(student[0, :4])
        given = scores.add_to(LossInputs(student, jnp.arange(4), None, drawn), chunk, softmax)
        return jnp.stack([jax.nn.softmax(drawn) @ objective(given)[0], given.escape_penalty[0]])

    moved, evaluate = (
        start.at[4].add(4.0),
        jax.jit(lambda logits: (expected_loss(logits), jax.jacrev(expected_loss)(logits))),
    )
    (before, gradient), (after, moved_gradient) = evaluate(start), evaluate(moved)
    p, bound = np.exp(log_softmax(moved)[4]), np.exp(log_softmax(teacher)[3])
    assert before[1] == 0
    assert after.tolist() == pytest.approx([float(before[0]), p * np.log(p / bound) - p + bound], abs=1e-5)
    np.testing.assert_allclose(np.append(gradient[0, 4:], moved_gradient[0, 4:]), 0, atol=1e-6)
    assert np.abs(gradient[0, :4]).max() > 0.01
    assert moved_gradient[1, 4] > 0.1


def test_the_penalty_equals_a_plain_computation(folders, tmp_path):
    """The student is sure of its own token ab, and of d, which the teacher reads only within cd."""
    ours, theirs = (tiny.chat_of(folders[name]) for name in ("ab", "cd"))
    (a, c, d), (pair,) = (ours.encode(letter)[0] for letter in "acd"), ours.encode("ab")
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "completion": "xcd"}])
    settings = {"student.model": folders["ab"], "teacher.model": folders["cd"], "data.path": data}
    stepper = tiny.Stepper("distill", settings | {"batch.rollout_share": 0, "batch.prompts": 1})
    weights = dict(stepper.state.student.weights)
    prompt, reply = ours.prompts([tiny.conversation("Q")])[0], [*ours.encode("xcd"), 0]
    table = weights["embed_tokens.weight"]
    for token, position in ((pair, 0), (d, 2)):  # it outdoes the likeliest token there
        likeliest = plain.logprobs(weights, prompt, reply)[position].argmax()
        weights["embed_tokens.weight"] = weights["embed_tokens.weight"].at[token].set(2 * table[likeliest])
    p = np.exp(plain.logprobs(weights, prompt, reply))
    q = np.exp(plain.logprobs(tiny.weights_of(folders["cd"]), theirs.encode("[Q]>"), [*theirs.encode("xcd"), 0]))
    on_pair = [
        max(x, b) * np.log(max(x, b) / b) - max(x, b) + b for x, b in zip(p[[0, 1, 3], pair], q[:, a], strict=True)
    ]
    inside = max(0, np.log(p[2, d] * (q[1, c] + q[1, pair]) / q[1, pair])) ** 2 / 2
    assert min(on_pair[0], inside) > 0.01
    stepper.state = stepper.state._replace(student=stepper.state.student.with_weights(weights))
    metrics, _ = stepper(1)
    assert metrics["escape_penalty"] == pytest.approx((sum(on_pair) + inside) / 4, rel=1e-3)
    assert metrics["loss"] == pytest.approx(metrics["reverse_kl"] * 3 / 4 + metrics["escape_penalty"], rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward.name": "math"}, "A task reward needs a teacher with the student's tokenizer"),
        ({"loss.discount": 0.5}, "loss.discount needs a teacher"),
        ({"teacher.ema": 0.5}, "teacher.ema needs a teacher"),
        ({"environment.name": "tests.helpers.environments:Lookup"}, "An environment needs a teacher"),
        ({"teacher.url": "http://127.0.0.1:1"}, "A served teacher needs the student's tokenizer"),
        ({}, "Steps needs a teacher"),
    ],
)
def test_what_alignment_cannot_give_is_refused(distill, folders, settings, message):
    start = (
        tiny.Stepper if settings else lambda name, given: opd_jax.Steps(opd_jax.load_config(name, tiny.SMALL | given))
    )
    with pytest.raises(UserError, match=message):
        start("distill", distill | {"teacher.model": folders["cd"]} | settings)


def test_a_mixture_has_teachers_of_both_tokenizers(distill, folders, prompts):
    settings = {key: value for key, value in distill.items() if key != "data.path"}
    settings |= {"student.model": folders["chatty"], "mixture.a.path": prompts, "mixture.b.path": prompts}
    ours = tiny.Stepper("distill", settings | {"mixture.b.teacher": folders["permuted"]})
    assert_same_steps(ours, tiny.Stepper("distill", settings))


@pytest.mark.slow
def test_the_task_kl_is_the_mean_over_aligned_tokens(folders, teacher, prompts):
    options = {"dtype": "float32", "max_new_tokens": 8}
    found = opd_jax.evaluate(folders["chatty"], "kl", prompts, folders["permuted"], **options)
    expected = opd_jax.evaluate(folders["chatty"], "kl", prompts, teacher, **options)
    assert found["reverse_kl"] == pytest.approx(expected["reverse_kl"], rel=1e-4)
    assert found["aligned_share"] == 1


@pytest.mark.slow
def test_two_hosts_give_the_same_loss(distill, folders, launch, tmp_path):  # noqa: F811
    settings = distill | {"student.model": folders["chatty"], "steps": 1}
    hosts = launch(*training(tmp_path, settings | {"teacher.model": folders["permuted"]}), hosts=2)
    assert statuses(hosts) == [0, 0]
    assert Run(tmp_path).metrics()[0]["loss"] == pytest.approx(
        tiny.Stepper("distill", settings)(1)[0]["loss"], rel=1e-4
    )
