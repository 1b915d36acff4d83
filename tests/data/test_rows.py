import gzip
import json
import random

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from opd_jax.config import Source
from opd_jax.data import text_files
from opd_jax.data.conversations import answers_of, read_prompts, source_rows, to_conversation
from opd_jax.data.messages import as_columns
from opd_jax.data.rows import Row, read_rows
from opd_jax.errors import UserError
from tests.helpers import tiny

PROMPTS = ["025", "NA", "2024-01-02", 'say "hi", 你好; ok']
CSV = 'prompt,id\n025,1\nNA,2\n2024-01-02,3\n"say ""hi"", 你好; ok",4\n'
JSONL = "".join(json.dumps({"prompt": prompt}, ensure_ascii=False) + "\n" for prompt in PROMPTS)


def prompts_in(path, **settings):
    return [item.messages[-1]["content"] for item in read_prompts(Source(path=path, **settings))]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("d[1].jsonl", JSONL),
        ("d.JSONL", "\ufeff\n" + JSONL.replace("\n", "\r\n\r\n").replace("prompt", "Prompt")),
        ("d.json", json.dumps([{"question": prompt} for prompt in PROMPTS], indent=1)),
        ("d.json", json.dumps(PROMPTS)),
        ("d.json", json.dumps({"tags": ["x"], "eval_data": [{"prompt": prompt} for prompt in PROMPTS], "n": 4})),
        ("d.txt", "\ufeff" + "\r\n\r\n".join(PROMPTS)),
        ("d.csv", CSV),
        ("d.csv", "\ufeff" + CSV.replace("\n", "\r\n,\r\n").replace("prompt", " PROMPT ")),
        ("d.csv", "My prompts,\n\n" + CSV),
        ("d.csv", "Prompt\n" + CSV),
        ("d.csv", "sep=;\n" + CSV.replace(",", ";").replace('"";', '"",')),
        ("d.tsv", CSV.replace(",", "\t").replace('""\t', '"",')),
    ],
)
def test_files_as_people_save_them_give_the_same_prompts(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert prompts_in(tmp_path / name) == PROMPTS


def test_parquet_and_a_named_column(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"ask": PROMPTS, "prompt": list("abcd")}), tmp_path / "d.parquet")
    assert prompts_in(tmp_path / "d.parquet", column="ask", max_rows=3) == PROMPTS[:3]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", None, "There is no file"),
        ("d.jsonl", b"\n \n", "has no rows"),
        ("d.csv", b"prompt\n", "has no rows"),
        ("d.json", b"", "has no rows"),
        ("d.jsonl", b'{"prompt": "a"}\n{"prompt": \n', "line 2 is not valid JSON"),
        ("d.jsonl", b'{"prompt": "a"}\n[1]\n', "line 2: a row should be an object"),
        ("d.jsonl", b'{"prompt": "a"}\n{"prompt": " "}\n', "line 2 has no user message"),
        ("d.jsonl", b'{"query": "a", "id": 1}\n', "Its columns are: query, id. data.column"),
        ("d.jsonl", b'{"prompt": {"a": 1}}\n', "expected text"),
        ("d.jsonl", b'{"prompt": "\\ud800"}\n', "surrogate"),
        ("d.jsonl", b'{"messages": [{"role": "robot", "content": "a"}]}\n', "the role 'robot'"),
        pytest.param("d.jsonl", b"[" * 200_000, "nested too deeply", id="deep"),
        ("d.json", b'{"prompt": "a"}\n{"prompt": "b"}\n', "name the file .jsonl"),
        ("d.csv", b"prompt\nyes, no\n", "line 2 has more cells"),
        ("d.csv", b'prompt\n"open\nnext\n', "line 2 is not valid CSV"),
        ("d.csv", b"prompt,prompt\na,b\n", "two columns named prompt"),
        ("d.csv", "prompt\né\n".encode("cp1252"), "not UTF-8"),
        ("d.txt", "hello".encode("utf-16-le"), "not UTF-8"),
        ("d.parquet", b"not parquet", "not a Parquet file"),
        ("d.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "not a whole gzip file"),
        ("d.json", b'[{"prompt": "a"},\n{"prompt": "b"}', "line 2 is not valid JSON"),
        ("d.json", b'{"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]}', "keys are: train, test"),
        ("d.json", b'{"system": "S", "rows": [{"prompt": "a"}]}', "has system beside its rows"),
        ("d.tsv", b'id\tprompt\n1\t"Hello\n2\tA pipe of 5"\n3\tc\n', "line 2 opens a quote that joins 2 lines"),
        ("d.csv", b"query,kind\nWhy?,question\nHow?,other\n", "Its columns are: query, kind"),
        ("d.csv", b",query\n0,question\n1,other\n", "Its columns are: query"),
        ("d.csv", b"prompt\nfirst\nquestion,answer\nlast,one\n", "line 3 has more cells"),
        ("d.xlsx", b"PK", "Give a file that ends in"),
    ],
)
def test_bad_files_get_a_message_that_names_the_cause(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        prompts_in(tmp_path / name)


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_LINE_CHARACTERS", 100)
    (tmp_path / "d.txt").write_text("ok\n" + "x" * 200)
    with pytest.raises(UserError, match="line 2 is longer than the limit"):
        prompts_in(tmp_path / "d.txt")


@pytest.mark.parametrize(
    "row",
    [
        {"source": "x", "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"question": "Q", "final_answer": "1", "r1_solution_1": "A"},
        {"id": 1, "messages": tiny.conversation("Q", "A")},
        {"question": "Q", "answer": "A"},
        {"problem": "Q", "solution": "A", "answer": "1"},
        {"prompt": "Q", "completion": "A"},
        {"prompt": tiny.conversation("Q"), "completion": [{"role": "assistant", "content": "A"}]},
        {"instruction": "Q", "instances": [{"input": "", "output": "A"}]},
    ],
)
def test_known_layouts_need_no_setting(tmp_path, row):
    source = Source(path=tiny.write_rows(tmp_path / "d.jsonl", [row]))
    assert [item.messages for item in read_prompts(source)] == [tiny.conversation("Q")]
    assert to_conversation(next(source_rows(source)), source, completed=True).messages == tiny.conversation("Q", "A")


def test_the_prompt_of_a_conversation_with_a_system_prompt_and_suffix(tmp_path):
    dialogues = [tiny.conversation("Q", "A", "R", "B", system="old"), tiny.conversation("Q", "A", "R")]
    path = tiny.write_rows(tmp_path / "d.jsonl", [{"messages": messages} for messages in dialogues])
    found = [item.messages for item in read_prompts(Source(path=path, system_prompt="S", prompt_suffix="!"))]
    assert found == [tiny.conversation("Q!", system="S"), tiny.conversation("Q", "A", "R!", system="S")]


def test_hub_data_sets_are_loaded_by_subset_and_split(monkeypatch):
    splits = {name: datasets.Dataset.from_list([{"question": name}]) for name in ("test", "train")}

    def load_dataset(name, subset, split):
        if (name, subset) != ("org/set", "main"):
            raise FileNotFoundError("no such data set")
        return splits[split] if split else datasets.DatasetDict(splits)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert prompts_in("org/set", subset="main") == ["train"]
    assert prompts_in("org/set", subset="main", split="test") == ["test"]
    with pytest.raises(UserError, match="loading it from the hub failed"):
        prompts_in("org/other")


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("gsm8k/train.jsonl", 7473),
        ("math500/test.jsonl", 500),
        ("aime/aime_2024.parquet", 30),
        ("ifeval/prompts.jsonl", 541),
        ("chat/mt_bench_questions.jsonl", 80),
        ("chat/vicuna_bench_questions.jsonl", 80),
        ("chat/self_instruct_seed_tasks.jsonl", 175),
    ],
)
def test_public_files(public_data, name, count):
    assert len(prompts_in(public_data / name)) == count


Q_A = tiny.conversation("Q", "A")
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


def completed(row, **settings):
    return to_conversation(Row(row, "row 1"), Source(**settings), completed=True).messages


def calling(*arguments):
    calls = [{"type": "function", "function": {"name": "f", "arguments": each}} for each in arguments]
    return [*tiny.conversation("Q"), {"role": "assistant", "content": "", "tool_calls": calls}]


def test_a_row_that_resembles_a_header_stays_a_row(tmp_path):
    prompts = ["Fix this", "Which is it; question; or not", "prompt|problem", "question"]
    (tmp_path / "d.csv").write_text("\n".join(["prompt", *prompts]))
    assert prompts_in(tmp_path / "d.csv") == prompts


def test_a_tsv_cell_may_span_lines(tmp_path):
    pandas.DataFrame({"id": [1, 2], "prompt": ['a\n"b"', "c"]}).to_csv(tmp_path / "d.tsv", sep="\t")
    assert prompts_in(tmp_path / "d.tsv") == ['a\n"b"', "c"]


@pytest.mark.parametrize("seed", range(20))
def test_json_read_in_blocks_equals_json_read_whole(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(text_files, "BLOCK_CHARACTERS", draw.randint(1, 9))
    values = ['}],"\\', "你", 12345, -1.5e-30, [], {"a": [True]}]
    rows = [{"x": draw.choice(values), "y": draw.choice(values)} for _ in range(5)]
    whole = draw.choice([rows, {"before": draw.choice(values), "rows": rows, "after": -1.5e-30}])
    (tmp_path / "d.json").write_text(json.dumps(whole, indent=draw.choice([None, 2])))
    assert [row.values for row in read_rows(str(tmp_path / "d.json"), [])] == rows


def write_shards(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.table({"prompt": [name]}), folder / name)
        else:
            text = json.dumps({"prompt": name}).encode()
            (folder / name).write_bytes(gzip.compress(text, mtime=0) if name.endswith(".gz") else text)


@pytest.mark.parametrize(
    ("wanted", "others", "settings"),
    [
        ([f"data/train-0000{n}-of-00002.parquet" for n in (0, 1)], ["data/test-00000-of-00001.parquet"], {}),
        (["data/train_sft-00000-of-00001.parquet"], ["data/train_gen-00000-of-00001.parquet"], {"split": "train_sft"}),
        (["main/test.jsonl"], ["main/train.jsonl", "socratic/test.jsonl"], {"subset": "main", "split": "test"}),
        (["a.jsonl.gz", "more/b.jsonl"], [".cache/c.jsonl"], {}),
        (["train/0.jsonl"], ["test/0.jsonl", "stats.json"], {}),
    ],
)
def test_a_folder_gives_the_shards_of_one_split(tmp_path, wanted, others, settings):
    write_shards(tmp_path, ["README.md", *wanted, *others])
    assert prompts_in(tmp_path, **settings) == wanted


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["test.jsonl", "dev.jsonl"], "has the splits dev, test"),
        (["en/train.jsonl", "fr/train.jsonl"], "has the subsets en, fr"),
        (["train.jsonl", "train.parquet"], "may be copies"),
        (["train.jsonl", "more.jsonl"], "more.jsonl belongs to no split"),
        (["README.md", "train.jsonl.zst"], "holds no rows"),
    ],
)
def test_an_ambiguous_folder_is_refused(tmp_path, names, message):
    write_shards(tmp_path, names)
    with pytest.raises(UserError, match=message):
        prompts_in(tmp_path)


def test_folders_of_save_to_disk(tmp_path):
    splits = {"train": PROMPTS, "held_out": ["H"]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict({"prompt": rows}) for name, rows in splits.items()})
    saved.save_to_disk(tmp_path, num_shards={"train": 2, "held_out": 1})
    assert prompts_in(tmp_path) == prompts_in(tmp_path / "train") == PROMPTS
    assert prompts_in(tmp_path, split="held_out") == ["H"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"instruction": "Q", "input": "I", "output": "A", "system": "S", "history": [["P", "B"]]},
            tiny.conversation("P", "B", "Q\n\nI", "A", system="S"),
        ),
        ({"instruction": "Q", "output": "A", "history": "[['P', 'B']]"}, tiny.conversation("P", "B", "Q", "A")),
        ({"instruction": "Q", "context": "C", "response": "A", "category": "qa"}, tiny.conversation("Q\n\nC", "A")),
        ({"prompt": "Add 1 to", "input": 1, "output": "A"}, tiny.conversation("Add 1 to\n\n1", "A")),
        ({"question": "Q", "instruction": "I", "output": "A"}, tiny.conversation("I\n\nQ", "A")),
        ({"system_prompt": "S", "question": "Q", "response": "A"}, tiny.conversation("Q", "A", system="S")),
        ({"messages": Q_A, "instruction": "Q", "input": "", "system": None, "tools": "[]", "images": []}, Q_A),
        ({"messages": json.dumps(Q_A)}, Q_A),
        ({"messages": repr(Q_A)}, Q_A),
        ({"messages": None, "prompt": "Q", "output": "A"}, Q_A),
        ({"messages": Q_A + Q_A, "history": [["Q", "A"]]}, Q_A + Q_A),
        ({"prompt": json.dumps(Q_A[:1]), "completion": repr(Q_A[1:])}, Q_A),
        ({"prompt": '[{"a": 1}]', "completion": "[1]"}, tiny.conversation('[{"a": 1}]', "[1]")),
        ({"messages": [Q_A[0], {"role": "assistant", "content": [{"type": "text", "text": "A"}]}]}, Q_A),
        ({"messages": calling('{"x": null}')}, calling({"x": None})),
        ({"messages": calling({"x": None})}, calling({"x": None})),
        (
            {"prompt": "Q", "reasoning": "let me see", "response": "A"},
            [Q_A[0], Q_A[1] | {"reasoning_content": "let me see"}],
        ),
    ],
)
def test_all_that_a_row_says_is_in_its_conversation(row, expected):
    assert completed(row) == expected


@pytest.mark.parametrize("tools", [[TOOL], json.dumps([TOOL]), [json.dumps(TOOL)]])
def test_tools_survive_a_new_system_prompt(tools):
    messages = completed({"messages": tiny.conversation("Q", "A", system="old"), "tools": tools}, system_prompt="S")
    assert as_columns(messages) == {"messages": tiny.conversation("Q", "A", system="S"), "tools": [TOOL]}


def test_arrows_nulls_are_not_arguments(tmp_path):
    dialogues = [calling({"x": 1}), calling({"y": "it's"}, {"x": 2})]
    datasets.Dataset.from_dict({"messages": dialogues}).to_parquet(tmp_path / "d.parquet")
    frame = pandas.read_parquet(tmp_path / "d.parquet")
    frame.to_json(tmp_path / "d.jsonl", orient="records", lines=True)
    frame.to_csv(tmp_path / "d.csv")  # NumPy's arrays, printed without commas
    for name in ("d.parquet", "d.jsonl", "d.csv"):
        source = Source(path=tmp_path / name)
        assert [to_conversation(row, source).messages for row in source_rows(source)] == dialogues


def test_results_follow_the_order_of_their_calls():
    messages = calling({}, {})
    for call, name in zip(messages[1]["tool_calls"], "ab", strict=True):
        call["id"] = name
    messages += [{"role": "tool", "content": name, "tool_call_id": name} for name in "ba"]
    assert [message["content"] for message in completed({"messages": messages})[2:]] == ["a", "b"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Q", "choices": ["a", "b"], "answer": "a"}, "the column choices"),
        ({"question": "Q", "context": ["a", "b"], "answer": "a"}, "the column context"),
        ({"messages": Q_A, "context": "C"}, "the column context"),
        ({"messages": tiny.conversation("Q", "A", system="S"), "system": "T"}, "the column system"),
        ({"messages": json.dumps(Q_A)[:-5]}, "messages should be a list"),
        ({"messages": Q_A, "tools": "see above"}, "tools should be a list"),
        ({"messages": [Q_A[0], Q_A[1] | {"weight": 0.5}]}, "weight should be 0 or 1"),
        ({"messages": [Q_A[0], Q_A[1] | {"function_call": {"name": "f"}}]}, "the field function_call"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "a part of type image_url"),
        ({"messages": calling("x=1")}, "arguments of f are not a JSON object"),
        ({"messages": calling('{"a":' * 60 + "1" + "}" * 60)}, "nested more than 50 deep"),
        ({"problem": "Q", "solution": None, "answer": "1"}, "no value in its column solution"),
        ({"question": None, "instruction": "Answer this.", "output": "A"}, "its question is empty"),
        ({"problem": "Q", "solution": " ", "answer": "1"}, "no value in its column solution"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(row, message):
    with pytest.raises(UserError, match=f"row 1.*{message}"):
        completed(row)


def test_naming_the_column_says_that_the_prompt_is_whole():
    assert completed({"question": "Q", "choices": ["a"], "answer": "A"}, column="question") == Q_A
    assert completed({"a": {"ask": "Q", "say": "A"}}, column="a.ask", completion_column="a.say") == Q_A


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"Answer": "So.\n#### 7"}, ["7"]),
        ({"reward_model": {"style": "rule", "ground_truth": "7"}}, ["7"]),
        ({"answer": '["Paris", "paris"]'}, ["Paris", "paris"]),
        ({"answer": "['Paris' 'City of light']"}, ["Paris", "City of light"]),
        ({"answer": r"['\\frac12', '0.5']"}, [r"\frac12", "0.5"]),
        ({"answer": "[1, 2]"}, ["[1, 2]"]),
        ({"answer": "[]"}, ["[]"]),
        ({"answers": "[1, 2]"}, ["1", "2"]),
        ({"answer": [1, 2]}, ["1", "2"]),
    ],
)
def test_answers(row, expected):
    assert answers_of(Row(row, "row 1"), "") == expected


def test_a_blank_answer_is_not_taken_from_another_column():
    with pytest.raises(UserError, match="empty answer in final_answer"):
        answers_of(Row({"final_answer": None, "answer": "A long story"}, "row 1"), "")
