"""The caches on disk give back what was put in, hold it once, and do not grow for ever."""

import os
import random
import time

import pytest

from opd_jax import caches
from opd_jax.errors import UserError
from opd_jax.files import cache_folder
from tests.cli.test_commands import opd
from tests.data.test_sources import chat, opened, targets  # noqa: F401
from tests.helpers import tiny


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def flip_a_bit(file, place):
    damaged = bytearray(file.read_bytes())
    damaged[place] ^= 1
    with file.open("r+b") as writer:
        writer.write(damaged)


def age(folder, days):
    for path in (folder, *folder.rglob("*")):
        os.utime(path, (time.time() - days * 86400,) * 2)


@pytest.mark.parametrize("row", [{"text": "one two three"}, {"prompt": "Q", "response": "one two three"}])
@pytest.mark.parametrize(("name", "place"), [("records", -9), ("offsets", 8), ("summary.json", -3)])
def test_damage_that_keeps_the_size_is_mended(tmp_path, chat, row, name, place):  # noqa: F811
    path = tiny.write_rows(tmp_path / "d.jsonl", [row] * 2)
    first = opened(path, chat)
    expected = targets(first).tolist(), first.summary
    for file in cache_folder().rglob(name):
        flip_a_bit(file, max(place, -file.stat().st_size))
    again = opened(path, chat)
    assert (targets(again).tolist(), again.summary) == expected


def test_damage_during_a_run_is_not_trained_on(tmp_path, chat):  # noqa: F811
    source = opened(tiny.write_rows(tmp_path / "d.jsonl", [{"text": "one two three"}]), chat)
    flip_a_bit(next(cache_folder().rglob("records")), 16)
    with pytest.raises(UserError, match="has been damaged"):
        source.episodes(0)


def test_one_copy_serves_every_spelling_and_prompt(tmp_path, chat, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    noise = random.Random(0).randbytes(50_000).hex()
    asked = ["x" * 99, "a", "x" * 99, "x" * 99, "b", "c", "x" * 99]
    path = tiny.write_rows(tmp_path / "d.jsonl", [{"prompt": text, "noise": noise} for text in asked])
    (tmp_path / "link.jsonl").symlink_to(path)
    sizes = []
    for name, system in ((path, ""), ("cache/../d.jsonl", ""), ("link.jsonl", "S"), ("d.jsonl", "T")):
        source = opened(name, chat, share=1, system_prompt=system, max_prompt_tokens=50)
        assert [source.messages(row) for row in range(len(source))] == [
            tiny.conversation(text, system=system) for text in "abc"
        ]
        sizes.append(sum(file.stat().st_size for file in cache_folder().rglob("*") if file.is_file()))
    assert sizes[0] == sizes[1] and sizes[-1] < 1.01 * sizes[0]


def test_data_that_is_no_longer_used_goes(tmp_path, chat):  # noqa: F811
    def read(text):
        opened(tiny.write_rows(tmp_path / text, [{"text": text}]) if text != "kept" else tmp_path / "b.jsonl", chat)
        return set((cache_folder() / "data").iterdir())

    unused, both = read("a.jsonl"), read("b.jsonl")
    age(cache_folder(), 30)
    read("kept")
    assert read("c.jsonl") & both == both - unused


def test_old_programs_go_and_so_do_the_least_recent_on_a_small_disk(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setattr("jax.config.update", lambda *_: None)
    (folder := cache_folder() / "compiled").mkdir(parents=True)
    for days in (0, 3, 30):
        (folder / str(days)).write_text("program")
        age(folder / str(days), days)
    for share, left in ((0.1, ["0", "3"]), (0, ["0"])):
        monkeypatch.setattr(caches, "DISK_SHARE", share)
        opd("report", tmp_path)
        assert sorted(file.name for file in folder.iterdir()) == left
