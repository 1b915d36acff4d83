#!/usr/bin/env bash
# One host's part of tpu.sh, which puts the code and job.sh in ~/opd.
set -euo pipefail
cd "$(dirname "$0")/../.."
home=$PWD

# The job holds this lock for as long as it lives. A process id alone could be from before a reboot.
is_running() { ! flock --nonblock --shared lock true; }

case $1 in
  install) # uv fetches its own Python, since the image's may be too old
    [[ -x uv/bin/uv ]] || python3 -m pip install --quiet --target uv uv
    [[ -d env ]] || uv/bin/uv venv --quiet --python 3.12 env
    uv/bin/uv pip install --quiet --python env/bin/python --reinstall-package opd_jax './code[tpu]'
    if [[ -f code/requirements.txt ]]; then uv/bin/uv pip install --quiet --python env/bin/python -r code/requirements.txt; fi
    ;;
  start) # in a session of its own, which outlives the SSH connection
    rm -f status
    exec 9>lock
    flock 9
    setsid bash code/launch/tpu_host.sh retry >>log 2>&1 </dev/null &
    echo $! >pid
    ;;
  retry)
    source job.sh
    cd code
    for ((attempt = 1; ; attempt++)); do
      status=0
      "$home/env/bin/opd" "${arguments[@]}" 9>&- || status=$?
      if ((status == 0 || status == 2 || attempt == ATTEMPTS)); then break; fi
      echo "opd exited with status $status. Trying again in $PAUSE seconds."
      sleep "$PAUSE"
    done
    echo "$status" >"$home/status"
    ;;
  state)
    if is_running; then
      source job.sh
      echo "running $job"
    elif [[ -s status ]]; then
      echo "exited $(cat status)"
    else
      echo idle
    fi
    ;;
  stop) # a run saves a checkpoint on SIGTERM, unless it is waiting for a host that is gone
    if is_running; then
      group=-$(cat pid)
      kill -TERM -- "$group" || true
      for _ in $(seq 3000); do
        kill -0 -- "$group" 2>/dev/null || exit 0
        sleep 0.1
      done
      kill -KILL -- "$group" || true
    fi
    ;;
  log) tail -n 20 log ;;
esac
