#!/usr/bin/env bash
# Runs an opd command on every task of a Slurm job, and again after whatever may pass. With opd on the PATH:
#
#   sbatch --nodes=4 --gpus-per-node=8 launch/slurm.sh train --config my_config.py --workdir /shared/run
#
# Submit it from a folder that the nodes share. docs/pods.md has the rest.
#SBATCH --ntasks-per-node=1 --requeue --signal=TERM@300 --open-mode=append
set -euo pipefail
ATTEMPTS=${ATTEMPTS:-20} PAUSE=${PAUSE:-60}

command -v opd >/dev/null || { echo "opd is not on the PATH. Activate its environment before sbatch." >&2; exit 2; }
statuses=$(mktemp -d "$PWD/.opd-statuses.XXXXXX")
trap 'rm -rf "$statuses"' EXIT

# srun gives only the highest status, which is that of the tasks that it killed. So each notes its own.
task='
  opd "$@" &
  trap "kill -TERM $!" TERM
  while wait $!; status=$?; kill -0 $! 2>/dev/null; do :; done  # a signal ends the wait, and opd goes on to save
  touch "$0/$status"
  exit "$status"'

for ((attempt = 1; attempt <= ATTEMPTS; attempt++)); do
  srun --kill-on-bad-exit bash -c "$task" "$statuses" "$@" && exit
  if [[ -e $statuses/2 ]]; then exit 2; fi
  if [[ -e $statuses/143 ]]; then # it has saved ahead of the time limit
    scontrol requeue "$SLURM_JOB_ID"
    exit
  fi
  echo "Attempt $attempt of $ATTEMPTS failed." >&2
  sleep "$PAUSE"
done
exit 1
