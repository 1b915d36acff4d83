"""Status 2 is a user's error, which the launch scripts do not retry. Status 1 is what may pass."""

import errno
import socket
from unittest import mock

import pytest

import opd_jax
from opd_jax.checkpoints.lock import locked
from opd_jax.cli import main
from opd_jax.data import cache
from opd_jax.errors import TemporaryError, UserError, is_temporary
from opd_jax.extensions import reporting
from opd_jax.parallel import hosts
from opd_jax.teachers import servers
from tests.helpers import tiny
from tests.helpers.servers import StandIn


@pytest.fixture
def train(distill, tmp_path):
    return lambda changes: main(["train", "--config=distill", f"--workdir={tmp_path}", *tiny.flags(distill | changes)])


@pytest.mark.parametrize("typo", [{"stpes": 3}, {"student.model": "/no/such/model"}, {"data.path": "/no/such.jsonl"}])
def test_a_typo_is_the_users_error(train, typo):
    assert train(typo) == 2


def test_a_held_lock_may_pass(train, tmp_path):
    with locked(tmp_path):
        assert train({}) == 1


def test_a_full_disk_may_pass(train, monkeypatch):
    monkeypatch.setattr(cache, "_intact_summary", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    assert train({}) == 1


def test_a_teacher_that_does_not_answer_may_pass_and_one_that_refuses_does_not(train, teacher, monkeypatch):
    monkeypatch.setattr(servers, "_BACKOFF_SECONDS", 0)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert train({"teacher.url": f"http://127.0.0.1:{closed.getsockname()[1]}"}) == 1
    with StandIn("vllm", teacher) as server:
        for answer, status in ((503, 1), (400, 2)):
            server.fault = lambda _, answer=answer: answer
            assert train({"teacher.url": server.url}) == status
        server.shutdown()


@pytest.mark.parametrize(("error", "status"), [(UserError("no"), 2), (TemporaryError("later"), 1), (RuntimeError(), 1)])
def test_a_sweep_may_pass_if_a_cell_may(distill, tmp_path, error, status):
    command = ["sweep", "--config=distill", f"--workdir={tmp_path}", "--grid=seed=0,1", *tiny.flags(distill)]
    with mock.patch(f"{opd_jax.sweep.__module__}.train", side_effect=[UserError("no"), error]):
        assert main(command) == status


@pytest.mark.parametrize(
    ("cause", "temporary"), [(ConnectionError(), True), (FileNotFoundError(2, "no"), False), (KeyError(), False)]
)
@pytest.mark.parametrize("share", [hosts.together, hosts.on_leader])
def test_every_host_learns_whether_the_users_code_may_work_later(monkeypatch, share, cause, temporary):
    def reward():
        with reporting("The reward"):
            raise cause

    monkeypatch.setattr(hosts.jax, "process_count", lambda: 2)
    monkeypatch.setattr(hosts, "gather", lambda value: [value, {}])
    with pytest.raises(UserError) as raised:
        share(reward)
    assert is_temporary(raised.value) == temporary
