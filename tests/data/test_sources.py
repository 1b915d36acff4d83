import datetime
import decimal
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

import opd_jax
from opd_jax.config import Config
from opd_jax.data import documents, scan
from opd_jax.data.chat import Chat
from opd_jax.data.tokenization import Tokenization
from opd_jax.errors import UserError
from opd_jax.evaluation.graders import Grader, find_grader
from opd_jax.files import cache_folder
from opd_jax.fingerprints import checksum
from opd_jax.rollouts.completions import sample_to_file
from opd_jax.runs.reading import open_sources
from tests.checkpoints.test_buckets import bucket  # noqa: F401
from tests.helpers import tiny

WHOLE_ROW = Grader("own", lambda row, column: row, None)
WITH_TOOLS = "{{ tools | tojson if tools }}" + tiny.CHATML
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.fixture(scope="module")
def chat(teacher):
    return tiny.chat_of(teacher)


def opened(path, chat, share=0, grader=None, teacher=None, **data):
    settings = {"data": {"path": path, **data}, "batch": {"rollout_share": share}, "teacher": teacher or {}}
    return open_sources(Config.read(settings), grader, chat, 512)[0]


def targets(source):
    return np.concatenate([source.episodes(index)[0].completion for index in range(len(source))])


def test_dropped_and_cut_rows_are_counted(tmp_path, chat):
    rows = [{"prompt": "x" * asked, "response": "y" * told} for asked, told in ((4, 9), (4, 10), (5, 1), (90, 1))]
    rows.append({"messages": [*tiny.conversation("Q"), {"role": "assistant", "content": "A", "weight": 0}]})
    path = tiny.write_rows(tmp_path / "d.jsonl", rows)
    source = opened(path, chat, max_prompt_tokens=10, max_tokens=20)
    assert source.counts == {"rows": 2, "long prompts dropped": 2, "rows of weight 0 dropped": 1, "rows cut": 1}
    assert [source.episodes(index)[0].finished for index in (0, 1)] == [True, False]
    assert (source.row(1).values, source.messages(1)) == (rows[1], tiny.conversation("xxxx"))
    with pytest.raises(UserError, match="Every prompt"):
        opened(path, chat, max_prompt_tokens=6)


def test_many_long_rows_are_counted_from_a_sample(tmp_path, chat, monkeypatch):
    monkeypatch.setattr(scan, "_PROBED_BYTES", 0)
    monkeypatch.setattr(scan, "PROBED_ROWS", 100)
    rows = [{"prompt": "Q", "response": "y" * (40 if number < 100 else 5)} for number in range(400)]
    counts = opened(tiny.write_rows(tmp_path / "d.jsonl", rows), chat, max_tokens=20).counts
    assert counts["rows cut (estimated)"] == pytest.approx(100, abs=40)


def test_a_few_empty_prompts_on_the_hub_are_dropped(chat, monkeypatch):
    def publish(prompts):
        loaded = datasets.Dataset.from_dict({"prompt": prompts, "id": range(len(prompts))})
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: {"train": loaded})

    publish(["a", " ", None, "b"])
    assert opened("org/set", chat, share=1).counts == {"rows": 2, "long prompts dropped": 0, "empty rows dropped": 2}
    publish(["a", ""] * 20)
    with pytest.raises(UserError, match=r"20 of 40 rows are empty.*row 2"):
        opened("org/set", chat, share=1)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"problem": "Q", "answer": "1"}, "line 1 has its reply in solution, but .*line 2 has its reply in answer"),
        ({"problem": "Q", "solution": "A", "tools": [TOOL]}, "line 2: The chat template leaves out the tools"),
        ({"messages": [*tiny.conversation("Q"), {"role": "tool", "content": "T"}], "output": "A"}, "line 2: .*no tool"),
    ],
)
def test_a_bad_row_is_named_at_the_start(tmp_path, second, message):
    template = "{% if messages[-1].role == 'tool' %}{{ raise_exception('no tool') }}{% endif %}" + tiny.CHATML
    chat = tiny.chat_of(tiny.write_model(tmp_path / "m", tokenizer={"template": template}))
    path = tiny.write_rows(tmp_path / "d.jsonl", [{"problem": "Q", "solution": "A", "answer": "1"}, second])
    with pytest.raises(UserError, match=message):
        opened(path, chat)


def test_the_teachers_context_is_kept_from_the_student(tmp_path, chat):
    path = tiny.write_rows(tmp_path / "d.jsonl", [{"prompt": "Q", "context": "secret"}])
    ours, theirs = map(chat.decode, opened(path, chat, share=1, teacher={"context_column": "context"}).prompts(0))
    assert "secret" in theirs and "secret" not in ours


def test_a_rollout_answers_the_question_after_the_history(tmp_path, chat):
    path = tiny.write_rows(tmp_path / "d.jsonl", [{"instruction": "Q", "history": [["P", "B"]], "output": "A"}])
    assert opened(path, chat, share=0.5, prompt_suffix="!").messages(0) == tiny.conversation("P", "B", "Q!")


def test_a_reward_gets_values_of_the_types_that_they_had(tmp_path, chat):
    row = {"prompt": "Q", "day": datetime.date(2024, 1, 2), "more": {"raw": b"\xff", "price": decimal.Decimal("1.50")}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "d.parquet")
    assert opened(tmp_path / "d.parquet", chat, share=1, grader=WHOLE_ROW).reference(0).values == row


def test_checksums_are_those_that_released_runs_hold(tmp_path, chat):
    dialogue = [{"from": "human", "value": "it's 你"}, {"from": "gpt", "value": "A", "weight": 1}]
    rows = [
        {"id": 1, "instruction": "Q", "input": "I", "output": "A", "answer": "x #### 1", "hint": "H"},
        {"conversations": dialogue, "answer": [2, 3], "hint": "H", "finished": False, "sampling_flops": 5},
        {"prompt": "x" * 600, "response": "A", "answer": "4", "hint": "H"},
    ]
    path = tiny.write_rows(tmp_path / "d.jsonl", rows)
    texts = tiny.write_rows(tmp_path / "t.jsonl", [{"text": text} for text in ("it's", " ", "a\n\"b\" 'c'")])
    found = [
        opened(path, chat),
        opened(path, chat, share=1, grader=find_grader("math"), system_prompt="S", prompt_suffix="!"),
        opened(path, chat, share=0.5, grader=WHOLE_ROW, teacher={"context_column": "hint"}),
        opened(texts, chat),
    ]
    assert [source.checksum for source in found] == ["cab1fa1b", "58f17dc8", "8899934d", "46afd157"]
    assert chat.fingerprint == "68ccd851"


def test_the_checksum_covers_tools_and_weights(tmp_path):
    chat = tiny.chat_of(tiny.write_model(tmp_path / "m", tokenizer={"template": WITH_TOOLS}))
    plain, weighted = tiny.conversation("Q", "A", "R", "B"), tiny.conversation("Q", "A", "R", "B")
    weighted[1]["weight"] = 0
    rows = [{"messages": plain}, {"messages": weighted}, {"messages": plain, "tools": [TOOL]}]
    assert len({opened(tiny.write_rows(tmp_path / "d.jsonl", [row]), chat).checksum for row in rows}) == 3


def test_rows_are_checked_once_until_something_changes(tmp_path, chat, student):
    path, checked = tiny.write_rows(tmp_path / "d.jsonl", [{"prompt": "a"}]), []
    grader = Grader("own", lambda row, column: checked.append(row.values["prompt"]), None)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: len(opened(path, chat, 1, grader)), range(4))) == [1] * 4
    assert checked == ["a"]

    before, earlier = path.stat(), opened(path, chat, 1, grader)
    tiny.write_rows(path, [{"prompt": "b"}])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert opened(path, chat, 1, grader).messages(0) == tiny.conversation("b")
    assert earlier.messages(0) == tiny.conversation("a")
    opened(path, chat, 1, grader, prompt_suffix="!")
    opened(path, tiny.chat_of(student), 1, grader)
    opened(path, chat, 1, grader._replace(name="other"))
    assert checked == list("abbbb")


@pytest.mark.parametrize("name", ["records", "offsets", "summary.json"])
def test_a_half_written_cache_is_built_again(tmp_path, chat, monkeypatch, name):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = tiny.write_rows(tmp_path / "d.jsonl", [{"prompt": "a"}])
    opened(path, chat, share=1)
    for file in cache_folder().rglob(name):
        file.write_bytes(file.read_bytes()[:5])
    assert opened(path, chat, share=1).messages(0) == tiny.conversation("a")


def test_documents_are_cut_into_windows_with_nothing_dropped(tmp_path, chat, capsys):
    texts = {"README.md": "# A\n" + "word 你好 " * 30, "sub/b.TXT": "a <|im_end|> b"}
    (tmp_path / "sub").mkdir()
    for name, text in (texts | {"c.pdf": "%PDF", "e.md": " "}).items():
        (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    source = opened(tmp_path, chat, window_tokens=50)
    assert source.counts == {"documents": 2, "empty documents dropped": 1, "windows": 9, "files skipped": 1}
    assert "c.pdf" in capsys.readouterr().err
    assert source.longest_episode() == 50
    assert chat.decode(targets(source)) == "".join(text[1:] + "<|im_end|>" for text in texts.values())
    assert np.count_nonzero(targets(source) == tiny.TURN_END) == 2
    assert source.episodes(1)[0].prompt.tolist() == [source.episodes(0)[0].completion[-1]]


@pytest.mark.parametrize("splitter", [pre_tokenizers.ByteLevel(add_prefix_space=False), pre_tokenizers.Metaspace()])
def test_a_document_read_in_pieces_has_the_ids_of_the_whole(tmp_path, monkeypatch, splitter):
    words = ["the", " cat", " it's", "  ", "\n", ".\n\n", " 123", " 你好\u3002", " का"]
    text = "".join(random.Random(0).choices(words, k=2000))
    if isinstance(splitter, pre_tokenizers.Metaspace):  # SentencePiece's own models keep line breaks apart
        splitter = pre_tokenizers.Sequence([splitter, pre_tokenizers.Split(Regex("[\n\u3002]"), "isolated")])
    reference = Tokenizer(models.BPE())
    reference.pre_tokenizer = splitter
    reference.train_from_iterator([text], trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False))
    files = {"tokenizer.json": reference.to_str(), "tokenizer_config.json": json.dumps({"eos_token": "</s>"})}
    monkeypatch.setattr(documents, "BLOCK_CHARACTERS", 100)
    source = opened(tiny.write_rows(tmp_path / "d.jsonl", [{"text": text}]), Chat(Tokenization(files, "", (0,)), 9999))
    assert targets(source).tolist() == [*reference.encode(text).ids[1:], 0]
    assert source.checksum == checksum([text])


def test_documents_in_a_named_column(tmp_path, chat):
    path = tiny.write_rows(tmp_path / "d.jsonl", [{"body": "one", "question": "Q", "answer": "A"}])
    assert chat.decode(targets(opened(path, chat))) == "A<|im_end|>"
    assert chat.decode(targets(opened(path, chat, text_column="body"))) == "ne<|im_end|>"


def test_a_reply_beside_a_text_is_not_dropped(tmp_path, chat):
    with pytest.raises(UserError, match="has both text and response"):
        opened(tiny.write_rows(tmp_path / "d.jsonl", [{"text": "Q", "response": "A"}]), chat)


def test_a_data_sets_readme_is_not_trained_on(tmp_path, chat):
    (tmp_path / "data").mkdir()
    (tmp_path / "README.md").write_text("About")
    pyarrow.parquet.write_table(pyarrow.table({"text": ["one"]}), tmp_path / "data/train-00000-of-00001.parquet")
    assert chat.decode(targets(opened(tmp_path, chat))) == "ne<|im_end|>"


def test_samples_are_read_back_with_the_prompt_that_they_had(tmp_path):
    model = tiny.write_model(tmp_path / "m", tokenizer={"template": WITH_TOOLS})
    row = {"instruction": "Q", "context": "C", "system": "S", "history": [["P", "B"]], "tools": json.dumps([TOOL])}
    data, out, chat = tiny.write_rows(tmp_path / "d.jsonl", [row]), tmp_path / "out.jsonl", tiny.chat_of(model)
    for _ in range(2):  # the second finds its work done
        sample_to_file(model, data, out, max_new_tokens=4, dtype="float32")
    (written,) = tiny.read_lines(out)
    (scored,) = opd_jax.score(model, model, out, dtype="float32")
    assert written["tools"] == scored["tools"] == [TOOL]
    assert written["messages"] == scored["messages"]
    assert written["messages"][:-1] == tiny.conversation("P", "B", "Q\n\nC", system="S")
    (episode,) = opened(out, chat).episodes(0)
    prompt = chat.decode(opened(data, chat, share=1).prompts(0)[0])
    assert prompt.startswith(json.dumps([TOOL]))
    assert chat.decode([*episode.prompt, *episode.completion]).startswith(prompt)


def test_a_folder_in_a_bucket_is_read_again_when_a_shard_changes(bucket, chat):  # noqa: F811
    (bucket / "set/data").mkdir(parents=True)
    (bucket / "set/README.md").write_text("About")
    for reply in ("A", "Another"):
        table = pyarrow.table({"prompt": ["Q"], "response": [reply]})
        pyarrow.parquet.write_table(table, bucket / "set/data/train-00000-of-00001.parquet")
        assert chat.decode(targets(opened("gs://b/set", chat))) == f"{reply}<|im_end|>"
