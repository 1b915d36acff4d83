"""The launch scripts, against stand-ins for gcloud, pip, uv, srun and opd. A host is a folder."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

LAUNCH = Path(__file__).parents[2] / "launch"
TRAIN = ["train", "--config", "my_config.py", "--workdir", "gs://b/run", "--config.chat.system_prompt=it's $HOME; *"]
STAND_INS = {
    "gcloud": """
        echo "$*" >> "$WORLD/gcloud.calls"
        [[ "$1 $2 $3" == "compute tpus tpu-vm" && "$*" == *"--zone z"* ]] || exit 9
        case $4 in
          describe) cat "$WORLD/state" ;;
          create) [[ $6 == --spot ]] && mkdir -p "$WORLD"/hosts/{0,1} && echo READY > "$WORLD/state" ;;
          delete) rm -r "$WORLD/hosts" "$WORLD/state" ;;
          scp) for host in 0 1; do cp "$5" "$6" "$WORLD/hosts/$host/${7#pod:}" || exit; done ;;
          ssh)
            [[ $6 == --worker=all && $(cat "$WORLD/state") == READY ]] || exit 255
            for host in 0 1; do
              (cd "$WORLD/hosts/$host" && env -i PATH="$PATH" WORLD="$WORLD" HOST=$host bash -c "$8") || exit
            done ;;
        esac""",
    "python3": """[[ "$*" == "-m pip install "*" uv" ]] && mkdir -p uv/bin && cp "$WORLD/bin/uv" uv/bin""",
    "uv": """if [[ $1 == venv ]]; then mkdir -p env/bin; else cp "$WORLD/bin/opd" env/bin; fi""",
    # Each host follows its own plan, one word for each call: a status, or "wait" for a signal or for the file "go".
    "opd": """
        trap 'sleep 0.2; touch "$WORLD/saved.$HOST"; exit 143' TERM
        [[ -f my_config.py ]] || exit 9
        printf '%s\\n' "$@" "$HF_TOKEN" > "$WORLD/arguments.$HOST"
        read -ra plan < "$WORLD/plan.$HOST"
        echo $$ >> "$WORLD/calls.$HOST"
        step=${plan[$(wc -l < "$WORLD/calls.$HOST") - 1]}
        echo "host $HOST says $step"
        [[ $step == wait ]] || exit "$step"
        until [[ -e $WORLD/go ]]; do sleep 0.02; done""",
    # As with --kill-on-bad-exit: the first failure kills the other tasks, and the highest status is returned.
    "srun": """
        shift
        for host in 0 1; do HOST=$host setsid "$@" & tasks+=($!); done
        echo "${tasks[@]}" > "$WORLD/tasks"
        wait "${tasks[0]}" && { wait "${tasks[1]}"; exit; }
        kill -KILL -- "-${tasks[1]}"
        exit 137""",
    "scontrol": """echo "$*" > "$WORLD/scontrol.calls" """,
}


class World:
    def __init__(self, root):
        self.root, self.checkout, self.started = root, root / "checkout", []
        (root / "bin").mkdir()
        for name, script in STAND_INS.items():
            (root / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
            (root / "bin" / name).chmod(0o755)
        shutil.copytree(LAUNCH, self.checkout / "launch")
        (self.checkout / ".venv").mkdir()
        for name, text in {".venv/large": "", "my_config.py": "", ".gitignore": ".venv"}.items():
            (self.checkout / name).write_text(text)
        subprocess.run(["git", "init", "-q"], cwd=self.checkout, check=True)

    def plan(self, *plans):
        for host, plan in enumerate(plans):
            (self.root / f"plan.{host}").write_text(plan + "\n")

    def launch(self, script, *arguments, **changes):
        environment = {"PATH": f"{self.root / 'bin'}:{os.environ['PATH']}", "WORLD": str(self.root), "PAUSE": "0.05"}
        environment |= {"TPU": "pod", "ZONE": "z", "CREATE": "--spot", "HF_TOKEN": "hf_secret", "SLURM_JOB_ID": "7"}
        command = [self.checkout / "launch" / script, *arguments]
        options = {"cwd": self.checkout, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        self.started.append(subprocess.Popen(command, env=environment | changes, **options))
        return self.started[-1]

    def lines(self, name):
        return (self.root / name).read_text().splitlines() if (self.root / name).exists() else []

    @property
    def calls(self):
        return [len(self.lines(f"calls.{host}")) for host in (0, 1)]

    def wait_for_calls(self, calls):
        deadline = time.monotonic() + 60
        while self.calls != calls:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def kill_hosts(self):
        for host in (0, 1):
            os.killpg(os.getpgid(int(self.lines(f"calls.{host}")[-1])), signal.SIGKILL)


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    yield world
    (tmp_path / "go").touch()
    for process in world.started:
        process.kill()


def ending(process):
    said = process.communicate(timeout=120)[1]
    return process.returncode, said


def test_a_pod_is_made_again_after_a_preemption_and_gets_the_config_and_the_token(world):
    world.plan("wait 0", "wait 0")
    process = world.launch("tpu.sh", *TRAIN)
    world.wait_for_calls([1, 1])
    (world.root / "state").write_text("STOPPING")
    world.kill_hosts()
    (world.root / "state").write_text("PREEMPTED")
    assert ending(process)[0] == 0
    assert world.calls == [2, 2]
    assert world.lines("arguments.1") == [*TRAIN, "hf_secret"]
    calls = world.lines("gcloud.calls")
    assert [verb for call in calls if (verb := call.split()[3]) in ("create", "delete")] == [
        "create",
        "delete",
        "create",
    ]
    assert "hf_secret" not in "".join(calls)
    assert not (world.root / "hosts/0/opd/code/.venv").exists()
    assert (world.root / "hosts/0/opd/job.sh").stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_a_typo_on_one_host_stops_the_pod_and_its_correction_starts_anew(world):
    world.plan("wait 0", "2 0")
    status, said = ending(world.launch("tpu.sh", *TRAIN))
    assert (status, world.calls) == (2, [1, 1])
    assert "host 1 says 2" in said
    assert (world.root / "saved.0").exists()
    assert (ending(world.launch("tpu.sh", *TRAIN))[0], world.calls) == (0, [2, 2])


def test_the_hosts_retry_by_themselves_once_the_script_is_gone_and_it_follows_them_again(world):
    world.plan("wait wait", "wait wait")
    first = world.launch("tpu.sh", *TRAIN)
    world.wait_for_calls([1, 1])
    os.killpg(first.pid, signal.SIGKILL)
    first.wait()
    for host in (0, 1):
        os.kill(int(world.lines(f"calls.{host}")[0]), signal.SIGKILL)
    world.wait_for_calls([2, 2])

    status, said = ending(world.launch("tpu.sh", *TRAIN, "--config.seed=1"))
    assert status == 2 and "Another command is running" in said
    asked, again = len(world.lines("gcloud.calls")), world.launch("tpu.sh", *TRAIN)
    while len(world.lines("gcloud.calls")) < asked + 3 and again.poll() is None:
        time.sleep(0.01)
    (world.root / "go").touch()
    assert (ending(again)[0], world.calls) == (0, [2, 2])


def test_a_pod_is_given_up_and_a_workdir_on_one_hosts_disk_is_refused(world):
    world.plan("1 1 1", "1 1 1")
    assert ending(world.launch("tpu.sh", *TRAIN, ATTEMPTS="2", CREATE=""))[0] == 1
    assert ending(world.launch("tpu.sh", *TRAIN[:3]))[0] == 2
    assert world.calls == [0, 0]
    assert ending(world.launch("tpu.sh", *TRAIN, ATTEMPTS="3"))[0] == 1
    assert max(world.calls) == 3


@pytest.mark.parametrize(("plan", "status", "calls"), [("2", 2, 1), ("1 134 0", 0, 3), ("1 1 1 1", 1, 3)])
def test_slurm_retries_all_but_a_typo(world, plan, status, calls):
    world.plan(plan, "0 0 0" if status == 0 else "wait wait wait")
    assert (ending(world.launch("slurm.sh", *TRAIN, ATTEMPTS="3"))[0], world.calls[0]) == (status, calls)
    assert world.lines("arguments.0") == [*TRAIN, "hf_secret"]
    assert not world.lines("scontrol.calls")
    assert not list(world.checkout.glob(".opd*"))


def test_slurm_lets_a_run_save_before_its_time_limit_and_requeues_it(world):
    world.plan("wait", "wait")
    process = world.launch("slurm.sh", *TRAIN)
    world.wait_for_calls([1, 1])
    for task in world.lines("tasks")[0].split():
        os.kill(int(task), signal.SIGTERM)
    assert (ending(process)[0], world.calls) == (0, [1, 1])
    assert (world.root / "saved.0").exists()
    assert world.lines("scontrol.calls") == ["requeue 7"]
