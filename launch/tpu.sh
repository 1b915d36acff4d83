#!/usr/bin/env bash
# Runs an opd command on every host of a TPU VM, and sees it through preemptions. Run it from the checkout's root:
#
#   TPU=my-pod ZONE=us-east5-b launch/tpu.sh train --config my_config.py --workdir gs://my-bucket/run
#   TPU=my-pod ZONE=us-east5-b launch/tpu.sh stop
#
# CREATE holds the flags of `gcloud compute tpus tpu-vm create`, for a pod that is missing or preempted.
# The command goes on if this script ends, and the same call follows it again. docs/pods.md has the rest.
set -euo pipefail

: "${TPU:?is the name of the TPU VM}" "${ZONE:?is the zone of the TPU VM}"
export ATTEMPTS=${ATTEMPTS:-20} PAUSE=${PAUSE:-60}
FORWARD="ATTEMPTS PAUSE HF_TOKEN WANDB_API_KEY OPD_TEACHER_API_KEY LIBTPU_INIT_ARGS ${FORWARD:-}"

say() { echo "tpu.sh: $*" >&2; }
refuse() { say "$*"; exit 2; }
vm() { gcloud compute tpus tpu-vm "$@" --zone "$ZONE" --quiet; }
on_hosts() { vm ssh "$TPU" --worker=all --command "$1"; }
ask_hosts() { on_hosts "if [ -f opd/code/launch/tpu_host.sh ]; then bash opd/code/launch/tpu_host.sh $1; else echo idle; fi"; }

# The files that git does not ignore, and the command. Secrets go in a private file, and never on a command line.
pack() {
  git ls-files -z --cached --others --exclude-standard | while IFS= read -r -d '' file; do
    if [[ -e $file ]]; then printf '%s\0' "$file"; fi
  done | tar -czf "$scratch/code.tar.gz" --null -T -
  {
    echo "job=$job"
    echo "arguments=($(printf '%q ' "$@"))"
    for name in $FORWARD; do
      if [[ -n ${!name:-} ]]; then printf 'export %s=%q\n' "$name" "${!name}"; fi
    done
  } >"$scratch/job.sh"
  chmod 600 "$scratch/job.sh"
}

start() {
  ask_hosts stop >/dev/null &&
    on_hosts 'mkdir -p opd && chmod 700 opd' &&
    vm scp "$scratch/code.tar.gz" "$scratch/job.sh" "$TPU:opd/" --worker=all &&
    on_hosts 'cd opd && mkdir -p code && tar -xzf code.tar.gz -C code' &&
    ask_hosts install &&
    ask_hosts start
}

# Prints a line for each host: "idle", "running JOB" or "exited STATUS". It fails unless all of them answer.
poll() {
  local state
  state=$(vm describe "$TPU" --format 'value(state)') || state=MISSING
  case $state in
    READY) ask_hosts state; return ;;
    PREEMPTED | TERMINATED | MISSING)
      say "$TPU is $state."
      if [[ -n ${CREATE:-} ]]; then
        if [[ $state != MISSING ]]; then vm delete "$TPU" >&2; fi
        # shellcheck disable=SC2086  # several flags
        vm create "$TPU" $CREATE >&2 && ask_hosts state
        return
      fi ;;
    *) say "$TPU is $state." ;;
  esac
  return 1
}

finish() {
  ask_hosts log | awk '!seen[$0]++' >&2 || true
  ask_hosts stop >/dev/null || true
  exit "$1"
}

(($#)) || refuse "Give the arguments of opd, or stop."
if [[ $1 == stop ]]; then
  ask_hosts stop >/dev/null
  exit
fi
[[ -f launch/tpu_host.sh ]] && git rev-parse --git-dir >/dev/null || refuse "Run this from the root of a git checkout."
if [[ $1 == train || $1 == sweep ]] && [[ " $* " != *" --workdir"[\ =]"gs://"* && " $* " != *" --workdir"[\ =]/* ]]; then
  refuse "Give a --workdir that all hosts share and that outlasts them, such as gs://BUCKET/run."
fi

job=$(printf '%q ' "$@" | cksum | cut -d ' ' -f 1)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
pack "$@"

following=false # until then, an exit status on a host is an earlier command's
setbacks=0      # since the command was last seen running
while ((setbacks < ATTEMPTS)); do
  if ! states=$(poll); then
    setbacks=$((setbacks + 1))
  elif grep '^running' <<<"$states" | grep -vx "running $job" >/dev/null; then
    refuse "Another command is running on $TPU. End it with: launch/tpu.sh stop"
  elif ! grep -qvx "running $job" <<<"$states"; then
    following=true setbacks=0
  elif $following && grep -qx 'exited 2' <<<"$states"; then
    finish 2
  elif $following && grep -q '^exited [^0]' <<<"$states"; then
    finish 1
  elif $following && ! grep -qvx 'exited 0' <<<"$states"; then
    finish 0
  elif ! $following || grep -qx idle <<<"$states"; then
    say "Starting on $TPU. Each host writes to opd/log."
    following=false setbacks=$((setbacks + 1))
    if start; then following=true; fi
  fi
  sleep "$PAUSE"
done
say "Giving up after $ATTEMPTS tries to reach or start $TPU."
exit 1
