"""The post's experiments: the generated world, the published configs, and every pipeline on stand-ins."""

import itertools
import json
import re
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from upath import UPath

import opd_jax
from experiments.post import cities, slips, world
from experiments.post.__main__ import EXPERIMENTS, main
from experiments.post.results import Arm, Result
from experiments.post.scales import CHAT, REASONING, load_scale
from opd_jax.checkpoints.resolve import resolve_untrained
from opd_jax.config import flatten
from tests.helpers import tiny

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("world")
    world.write_world(folder, 48)
    rows = {str(file.relative_to(folder).with_suffix("")): tiny.read_lines(file) for file in folder.rglob("*.jsonl")}
    return rows | {"tokenizer": resolve_untrained(str(folder / "student"), 0).tokenization.tokenizer}


def test_held_out_items_are_not_in_training(files):
    def items(name):  # whatever the order of the words
        return {tuple(sorted(row["prompt"].split())) for row in files[name]}

    for task in ("sums", "lists"):
        for first, second in itertools.combinations(("train", "validation", "test"), 2):
            assert not items(f"{task}/{first}") & items(f"{task}/{second}")
    recall = [items(f"news{batch}/{part}") for batch in range(3) for part in ("validation", "test")]
    for first, second in itertools.combinations([*recall, items("known/questions")], 2):
        assert not first & second
    assert not items("chat") & set.union(items("lists/validation"), items("lists/test"), *recall)


def test_every_recalled_fact_is_in_its_documents_and_no_others(files):
    for row in files["news1/test"]:
        name = re.search(r"(?:does) (\w+ \w+)", row["prompt"])[1]
        about = [document["text"] for document in files["news1/documents"] if name in document["text"]]
        assert about
        assert all(row["answer"] in text for text in about)
        assert not any(name in document["text"] for document in files["known/documents"] + files["news0/documents"])


def test_the_graders_accept_the_references_as_the_tokenizer_returns_them(files):
    tokenizer = files["tokenizer"]
    for name, column, grade in (("sums", "solution", world.solved), ("lists", "completion", world.obeyed)):
        for row in files[f"{name}/test"]:
            assert tokenizer.unk_token_id not in (ids := tokenizer.encode(row[column])) + tokenizer.encode(
                row["prompt"]
            )
            assert grade(tokenizer.decode(ids), row)
    assert all(int(row["answer"]) == sum(map(int, row["prompt"].split()[1:])) for row in files["sums/test"])


def test_the_graders_refuse_each_kind_of_slip():
    row = {"kind": "animals", "first": "owl", "count": 3, "separator": "commas", "tone": "loudly"}
    assert world.obeyed("owl , cat , owl !", row)
    wrong = ["owl , cat !", "cat , owl , dog !", "owl , cat , cat !", "owl , red , cat !", "owl - cat - dog !", ""]
    assert not any(world.obeyed(text, row) for text in [*wrong, "owl , cat , dog ."])
    assert not any(world.solved(text, {"answer": "9"}) for text in ("+9 =9", "+9 =9 Total =19", "Total =9 +2", ""))


def test_the_cities_are_held_out_and_no_prompt_gives_its_answer_away(tmp_path):
    cities.write_cities(tmp_path)
    for task in cities.TASKS:
        rows = [
            row
            for part in ("train", "validation", "test")
            for row in tiny.read_lines(tmp_path / task / f"{part}.jsonl")
        ]
        assert len({row["prompt"] for row in rows}) == len(rows) > 300
        for row in rows:
            assert cities.placed(f"It is in {row['answer']}.", row, True, row["fewest"])
            assert not cities.placed(row["prompt"], row, True, row["fewest"])


def test_only_a_whole_right_answer_of_the_right_length_is_placed():
    row, right = {"answer": "France", "fewest": 5, "most": 12}, "Lyon is in France."
    assert [cities.placed(right, row, True, length) for length in (4, 5, 12, 13)] == [False, True, True, False]
    assert not cities.placed(right, row, False, 8)
    wrong = ["", "Lyon is in Lyon.", "Spain, Italy or France.", "Lyon is in Francetown.", f"{right} {right}"]
    assert not any(cities.placed(text, row, True, 8) for text in wrong)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("+3 =3 +2 =5 +7 =12 Total =12", "cfcffffff"),
        ("+3 =3 +2 =6 +7 =13 Total =13", "cfcfaaaaa"),
        ("+3 =3 +3 =6", "cfcaa"),
        ("+3 =3 +2 =5 +7 =12 Total =12 +2", "cfcffffffa"),
        ("+3 =3", "cfc"),
    ],
)
def test_positions_are_choices_or_forced_until_the_first_slip(reply, expected):
    kinds = slips.kinds_of_position("Add +2 +3 +7 <reply>", reply, len(expected))
    assert "".join(kind[0] for kind in kinds) == expected


def test_a_band_is_one_runs_interval_or_the_deviation_of_several():
    intervals = {"a": [[0.0, 0.4], [0.3, 0.9]]}
    assert Arm("", scores={"a": [[0.1], [0.6]]}, intervals=intervals).band("a").tolist() == [[0.0, 0.3], [0.4, 0.9]]
    assert Arm("", scores={"a": [[1, 1, 1], [1, 2, 3]]}, intervals=intervals).band("a").tolist() == [[1, 1], [1, 3]]


def test_the_cost_of_a_target_is_read_off_the_mean_curve():
    arm = Arm("", costs={"steps": [0, 10, 20, 30]}, scores={"a": [[0.1, 0.1], [0.2, 0.4], [0.7, 0.7], [0.4, 0.4]]})
    assert [arm.cost_to_reach("a", target, "steps") for target in (0.05, 0.5, 0.8)] == [0, pytest.approx(15), None]


@pytest.mark.parametrize("file", sorted(ROOT.glob("experiments/post/results/*/*.jsonl")), ids=lambda file: file.stem)
def test_the_docs_show_each_result(file):
    page = (ROOT / "docs" / "experiments.md").read_text()
    assert Result.read(file).table() in page
    assert f"{file.parent.name}/{file.stem}.png" in page


@pytest.mark.parametrize("devices", ["v5p:64", "h100:64"])
@pytest.mark.parametrize("family", ["", "qwen35"])
@pytest.mark.slow
def test_the_published_configs_fit_their_hardware(public_data, family, devices):
    for name in REASONING + CHAT:
        config, models = opd_jax.load_config(f"{name}:{family}"), {}
        for key in ("student", "teacher"):
            if model := getattr(config, key).model:  # a run has the architecture of the family's base
                stem = "Qwen3.5-9B" if family == "qwen35" else model[5:] if "Qwen/" in model else "Qwen3-8B-Base"
                models[f"{key}.model"] = str(public_data / "models" / stem)
        plan = opd_jax.plan(opd_jax.load_config(config, models), devices)
        assert plan.fits, (name, plan.advice)


@pytest.mark.parametrize("key", ["runs.reasonning.steps", "runs.reasoning.stepps", "seeds.*.x", "exams", "sedes"])
def test_a_misspelt_override_is_refused(key, tmp_path):
    with pytest.raises(opd_jax.UserError, match=key.partition(".")[0]):
        load_scale("paper", tmp_path, {key: "1"})


def test_a_scale_may_live_in_a_bucket():
    scale = load_scale("paper", UPath("memory://bucket/post"), {"runs.*.mesh.tensor": "4"})
    assert scale.documents["0"] == "memory://bucket/post/world/news0/documents.jsonl"
    assert {config.mesh.tensor for config in scale.runs.values()} == {4}


def write_stand_in_data(folder):
    """In the layouts of the hub's data sets."""
    folder.mkdir()
    asked = [(f"{n}+1?", str(n + 1)) for n in range(8)]
    tables = {
        "open-thoughts/OpenThoughts3-1.2M": [
            {"domain": "math", "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]}
            for q, a in asked
        ],
        "zwhe99/DeepMath-103K": [{"question": q, "final_answer": a, "r1_solution_1": a} for q, a in asked],
        "allenai/tulu-3-sft-mixture": [{"id": q, "messages": tiny.conversation(q, a)} for q, a in asked],
        "HuggingFaceH4/aime_2024": [{"problem": q, "solution": a, "answer": a.zfill(3)} for q, a in asked],
        "google/IFEval": [
            {"prompt": q, "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{"num_words": None}]}
            for q, _ in asked
        ],
        "Impulse2000/simple_bench_public-20-12-2024": [{"prompt": q, "answer": "B"} for q, _ in asked],
    }
    for number, rows in enumerate(tables.values()):
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{number}.parquet")
    return {name: folder / f"{number}.parquet" for number, name in enumerate(tables)}


def stand_in_flags(scale, folder, model):
    """Every hub model becomes `model`, and every size small."""
    data, values = write_stand_in_data(folder / "data"), flatten(load_scale(scale, folder, {}).model_dump())
    changes = {key: model for key, value in values.items() if str(value).startswith("Qwen/")}
    changes |= {key: data[value] for key, value in values.items() if str(value) in data}
    changes |= {
        "exams.reasoning.data": data["HuggingFaceH4/aime_2024"],
        "exams.instructions.data": data["google/IFEval"],
    }
    changes |= {f"{group}.*.dtype": "float32" for group in ("runs", "exams", "writing")}
    changes |= {f"{group}.max_new_tokens": 8 for group in ("runs.*.sampling", "exams.*", "writing.*")}
    changes |= {"runs.*.steps": 2, "runs.*.checkpoint.every": 1, "runs.*.checkpoint.keep_weights_every": 1}
    changes |= {"runs.*.batch.prompts": 2, "runs.*.batch.samples_per_prompt": 2, "runs.*.batch.micro_tokens": 256}
    changes |= {"exams.*.max_rows": 8, "exams.*.samples": 1, "exams.view.samples": 16, "new_people": 4, "lora_rank": 4}
    changes |= {f"runs.{name}.lora.rank": 4 for name in ("sparse_reward", "dense_reward", "one_prompt")}
    flags = [f"--config.{key}={value}" for key, value in changes.items()]
    return [f"--scale={scale}", f"--workdir={folder}", *flags]


THINKING = "{% if enable_thinking %}{% endif %}" + tiny.CHATML


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        ["off_policy", "reasoning", "discount", "losses", "dense_reward", "one_prompt"],
        ["personalization", "assistant", "self_training", "continual", "token_view"],
    ],
    ids=["reasoning", "chat"],
)
def test_the_published_pipelines_run_on_stand_ins_and_skip_what_is_done(tmp_path, names):
    model = tiny.write_model(tmp_path / "model", tokenizer={"template": THINKING}, **tiny.VARIANTS["qwen3"])
    flags = stand_in_flags("paper", tmp_path, model)
    assert main([*names, *flags]) == 0
    results = {name: Result.read(tmp_path / "results" / f"{name}.jsonl") for name in names}
    assert all((tmp_path / "results" / f"{name}.png").stat().st_size for name in names)
    if "reasoning" in results:
        sft, rl, distilled, _, _ = (arm.costs for arm in results["reasoning"].arms)
        assert (sft["steps"], rl["prompts"]) == ([0, 4, 8], [0, 2, 4])
        assert rl["all_flops"] == rl["flops"]
        assert sft["all_flops"][-1] == pytest.approx(sft["flops"][-1] * 4 / 3)  # a teacher of the student's size
        *_, imitated = results["dense_reward"].arms
        assert imitated.costs["prompts"] == [0, 4, 8]  # as many sequences as the others sample
        assert imitated.costs["all_flops"][-1] > imitated.costs["flops"][-1]
        assert distilled["all_flops"][-1] == pytest.approx(distilled["flops"][-1] * 5 / 4, rel=0.01)
    else:
        assert [arm.costs["steps"][-1] for arm in results["continual"].arms] == [6, 12, 0]

    def written():
        kept = ("metrics.jsonl", "metadata", "0.json", "1.json", "2.json", "own.jsonl", "gradient_noise.json")
        return {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*") if file.name in kept}

    before = written()
    assert main([*names, *flags]) == 0
    assert main([*names, *flags, "--config.runs.*.steps=1"]) == 2
    assert written() == before
    assert results == {name: Result.read(tmp_path / "results" / f"{name}.jsonl") for name in names}


@pytest.mark.slow
def test_the_qwen35_pipeline_runs_on_a_recurrent_stand_in(tmp_path, prompts):
    untrained = tiny.write_untrained(tmp_path / "untrained", tiny.QWEN3_5, template=THINKING)
    settings = {"student.model": untrained, "student.random_init": True, "data.path": prompts}
    model = tiny.train("sft", tmp_path / "model", settings | {"batch.micro_tokens": 256, "remat": True}).path
    assert main(["reasoning", *stand_in_flags("paper-qwen35", tmp_path, model)]) == 0
    assert [arm.is_curve for arm in Result.read(tmp_path / "results/reasoning.jsonl").arms] == [True] * 4 + [False]


@pytest.mark.slow
def test_the_small_scale_tunes_on_validation_and_repeats_the_best_rate(tmp_path):
    changes = {"pretraining.*.steps": 2, "runs.*.steps": 2, "exams.*.max_rows": 8, "writing.*.max_rows": 8, "seeds": 2}
    assert main(["assistant", f"--workdir={tmp_path}", *(f"--config.{k}={v}" for k, v in changes.items())]) == 0
    _, _, midtrained, distilled, _ = Result.read(tmp_path / "results/assistant.jsonl").arms
    assert midtrained.search[str(midtrained.learning_rate)] == max(midtrained.search.values())
    assert len(midtrained.search) >= 3
    assert [len(seeds) for seeds in distilled.scores["recall0"]] == [2, 2, 2]

    second = tmp_path / f"midtrain-own=0.3/rate={midtrained.learning_rate:g},seed=1"
    (restored,) = tmp_path.glob("*0.3-restored/*seed=1/config.json")
    assert json.loads(restored.read_text())["student"]["model"] == str(second)
    assert {Path(json.loads(file.read_text())["data"]).name for file in second.glob("evaluations/*/*")} == {
        "test.jsonl"
    }


@pytest.mark.slow
def test_slips_with_every_position_kept_trains_as_the_sampled_loss_does(tmp_path, monkeypatch):
    kept = {"All": (slips.CHOICE, slips.FORCED, slips.AFTER_SLIP), "Choices": (slips.CHOICE,)}
    monkeypatch.setattr(slips, "KEPT", kept)
    changes = {"pretraining.*.steps": 2, "runs.*.steps": 2, "exams.*.max_rows": 8, "writing.*.max_rows": 8}
    changes |= {"seeds": 1, "tune": False}
    assert main(["slips", f"--workdir={tmp_path}", *(f"--config.{k}={v}" for k, v in changes.items())]) == 0
    assert [arm.label for arm in Result.read(tmp_path / "results/slips.jsonl").arms][:3] == ["Sampled loss", *kept]

    def weights(name):
        (folder,) = (tmp_path / name).iterdir()
        arrays = ocp.StandardCheckpointer().restore(folder / "checkpoints/2/weights")
        return np.concatenate([np.ravel(array) for array in arrays.values()])

    whole = weights("distil")
    assert np.abs(weights("distil-choice-forced-after a slip") - whole).mean() < 1e-6
    assert np.abs(weights("distil-choice") - whole).mean() > 1e-5


def test_every_experiment_has_a_result():
    assert {file.stem for file in ROOT.glob("experiments/post/results/*/*.jsonl")} == set(EXPERIMENTS)
