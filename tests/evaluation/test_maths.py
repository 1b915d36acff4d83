import json
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pyarrow.parquet
import pytest

from opd_jax.evaluation import maths
from opd_jax.evaluation.maths import grade_maths


def read_jsonl(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


@pytest.mark.parametrize(
    ("response", "gold"),
    [
        (r"So \boxed{0.5}.", r"\frac{1}{2}"),
        (r"$\boxed{\sqrt{8}}$", r"2\sqrt{2}"),
        (r"\boxed{(1, \pi)}", "\\left( 1,\n\\pi \\right)"),
        (r"\boxed{16}", "016"),
        ("The answer is 27.", "27.0"),
        (r"\boxed{0.00001}", "1e-05"),
        ("She pays $1200.", "3 * 400 = 1200\n#### 1,200"),
        (r"<think>\boxed{3}</think>\boxed{4}", "4"),
        (r"No doubt: $\boxed{\text{Yes}}$", "Yes"),
        (r"\boxed{yes}", "True"),
        ("**Answer:** false", r"\text{False}"),
        ("Yes, as there is no gap.", "Yes"),
        (r"First \boxed{5}. That was a slip, so \boxed{7}.", "7"),
        (r"The final answer is $\boxed{5}$. I hope it is correct. No: \boxed{7}", "7"),
        (r"$x = \boxed{1}$ and $x = \boxed{2}$", "1, 2"),
        (r"\boxed{7}, as a \boxed{} was asked for", "7"),
        (r"\boxed{2.5 \times 10^{12}}", "2.5e12"),
        (r"\boxed{2.5E+12}", "2500000000000"),
        (r"\boxed{602 \cdot 10^{21}}", "6.02e23"),
        (r"\boxed{3e-7}", r"3 \times 10^{-7}"),
        (r"\boxed{-1+2e}", "2e-1 + 0"),
        (r"\boxed{B. 0}", "B"),
        (r"\boxed{\textbf{(B)}\ 12}", r"\text{(B)}"),
        (r"\boxed{2^{-80}}", r"\frac{1}{2^{80}}"),
        (r"\boxed{0.333333}", r"\frac{1}{3}"),
    ],
)
def test_right_answers(response, gold):
    assert grade_maths([response], [gold]) == [True]


@pytest.mark.parametrize(
    ("response", "gold"),
    [
        (r"\boxed{711}", "11"),
        (r"\boxed{-5}", "5"),
        (r"\boxed{400}", "3 * 400 = 1200\n#### 1,200"),
        (r"<think>\boxed{3}</think>\boxed{4}", "3"),
        (r"<think>\boxed{3}", "3"),
        (r"Yes, let us see. \boxed{No}", "Yes"),
        ("No idea", "No"),
        (r"\boxed{\frac{", "1"),
        ("", "0"),
        (r"First \boxed{5}. That was a slip, so \boxed{7}.", "5"),
        (r"\boxed{5} or \boxed{7}", "7"),
        (r"\boxed{2.5 \times 10^{11}}", "2.5e12"),
        (r"\boxed{C. B}", "B"),
        (r"\boxed{(B) or (C)}", "B"),
        (r"\boxed{B + 1}", "B"),
        (r"\boxed{\frac{1}{2^{81}}}", r"\frac{1}{2^{80}}"),
        (r"\boxed{(1, \frac{1}{2^{81}})}", r"(1, \frac{1}{2^{80}})"),
        (r"\boxed{0.0000002}", "0.0000001"),
        (r"\boxed{0.0000002}", "0"),
        (r"\boxed{0}", r"\frac{1}{2^{80}}"),
    ],
)
def test_wrong_answers(response, gold):
    assert grade_maths([response], [gold]) == [False]


def test_verdicts_keep_their_order():
    responses = [rf"\boxed{{{number % 3}}}" for number in range(60)]
    assert grade_maths(responses, ["0"] * 60) == [True, False, False] * 20
    assert grade_maths([], []) == []


def test_lengths_must_agree():
    with pytest.raises(ValueError, match="shorter"):
        grade_maths(["1", "2"], ["1"])


@pytest.mark.slow
def test_an_endless_answer_is_wrong_and_spoils_no_other_even_off_the_main_thread():
    with ThreadPoolExecutor(1) as thread:
        verdicts = thread.submit(grade_maths, ["1", r"\boxed{9^{9^{9^9}}}", "1"], ["1"] * 3).result()
    assert verdicts == [True, False, True]
    assert all(grade_maths(["1"] * 50, ["1"] * 50))


def test_workers_persist_between_calls():
    with mock.patch.object(subprocess, "Popen", wraps=subprocess.Popen) as start:
        for _ in range(2 * maths.MAX_WORKERS):
            assert grade_maths(["1"], ["1"]) == [True]
    assert start.call_count <= maths.MAX_WORKERS


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_worker_has_bounded_memory():
    worker = maths._Worker()
    limit, _ = resource.prlimit(worker._process.pid, resource.RLIMIT_AS)
    assert limit == maths.BYTES_PER_WORKER


def test_a_worker_that_cannot_start_is_an_error_not_a_wrong_answer(monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with pytest.raises(RuntimeError, match="did not start"):
        maths._Worker()


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL)])
def test_an_unguarded_script_runs_once_and_takes_its_workers_with_it(tmp_path, ending, status):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, signal\n"
        "from opd_jax.evaluation.maths import grade_maths\n"
        f"print(grade_maths(['1'], ['1']), flush=True)\n{ending}"
    )
    # Workers inherit standard error, so this returns only once they have all exited.
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (status, "[True]\n", "")


@pytest.mark.slow
def test_agrees_with_every_gsm8k_label(public_data):
    graded = [
        (attempt["solution"], problem["ground_truth"].rpartition("A:")[2], attempt["is_correct"])
        for problem in read_jsonl(public_data / "graded/gsm8k_example_model_solutions.jsonl")
        for attempt in problem.values()
        if isinstance(attempt, dict)
    ]
    responses, answers, labels = zip(*graded, strict=True)
    assert len(labels) == 5276
    assert grade_maths(responses, answers) == list(labels)


@pytest.mark.slow
def test_accepts_every_math500_solution(public_data):
    problems = read_jsonl(public_data / "math500/test.jsonl")
    verdicts = grade_maths([row["solution"] for row in problems], [row["answer"] for row in problems])
    assert verdicts == [True] * 500


def test_reads_every_padded_aime_answer(public_data):
    answers = pyarrow.parquet.read_table(public_data / "aime/aime_2024.parquet")["answer"].to_pylist()
    assert grade_maths([rf"\boxed{{{int(answer)}}}" for answer in answers], answers) == [True] * 30
