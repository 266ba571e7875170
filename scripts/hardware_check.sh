#!/usr/bin/env bash
# The one command for a fresh inf2, trn1 or trn2 on Ubuntu 24.04: install, doctor, a short trial of the compiler, the
# whole compile, verify, benchmark, and replicas at --tp 1 against --tp 2.
# It goes on past a failed step, and leaves one file to send, with nothing private in it.
#   scripts/hardware_check.sh [CHECKPOINT] [compile flags...]
# INSTALL=no keeps the system's packages and the active Python environment as they are. SDK=2.31.1 installs that SDK.
set -uo pipefail
trap 'exit 130' INT

root=$(cd "$(dirname "$0")/.." && pwd)
release=nvidia/LocateAnything-3B
checkpoint=$release
case ${1:-} in
  -h | --help) sed -n '2,6s/^# //p' "$0" && exit ;;
  "" | -*) ;;
  *) checkpoint=$1 && shift ;;
esac
work=$(realpath -m "${WORK:-hardware-check}")
report=$work/report.txt
instance=$(cat /sys/devices/virtual/dmi/id/product_name 2>/dev/null || echo unknown)
[[ $instance =~ ^(inf2|trn1|trn2) ]] && chip=${BASH_REMATCH[1]} || chip=
target=${TARGET:-${chip:-inf2}}
failed=()
export PATH=$PATH:/opt/aws/neuron/bin PYTHONUNBUFFERED=1

private=("work=$work" "repository=$root")
hide() {  # a label, and what it stands for. Messages also give a path in full, its last name, a hub id alone, or a bucket
  local place=${2#s3://} whole
  whole=$(realpath -m -- "$2")
  [[ $2 == "$release" ]] || private+=("$1=${2%/}" "$1=${2%@*}" "$1=$whole" "$1=${whole##*/}")
  [[ $place == "$2" ]] || private+=("bucket=${place%%/*}")
}
hide checkpoint "$checkpoint"

flags=() lora=() donor=()  # only the first compile reads the checkpoint, so only it takes the last two
while (($#)); do
  case $1 in
    --lora=* | --reuse-graphs=* | --buckets=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
    --lora) lora=("${@:1:2}") && hide adapter "${2:-}" && shift ;;
    --reuse-graphs) donor=("${@:1:2}") && hide artifact "${2:-}" && shift ;;
    --buckets) flags+=("${@:1:2}") && { [[ -e $root/buckets/${2:-}.toml ]] || hide profile "${2:-}"; } && shift ;;
    *) flags+=("$1") ;;
  esac
  shift
done

record() { python3 "$root/scripts/redact.py" "$report" "${private[@]}"; }

step() {
  local name=$1 status
  shift
  SECONDS=0
  echo "== $name" | record
  (set -e; "$@") 2>&1 | record
  status=${PIPESTATUS[0]}
  echo "== $name: exit $status after $SECONDS s" | record
  ((status == 0)) || failed+=("$name")
  return "$status"
}

describe() {  # not neuron-ls, which gives the instance's id and other processes' command lines
  echo "$instance, $(uname -sr), $(nproc) processors, commit $(git -C "$root" rev-parse --short HEAD 2>/dev/null)"
  echo "For $target: $checkpoint ${flags[*]} ${lora[*]} ${donor[*]}"
  free -h
  dpkg-query --show 'aws-neuronx-*' 2>/dev/null || true
  python -m pip list --format=freeze 2>/dev/null | grep -iE '^(libneuronxla|neuronx|nki|numpy|torch|transformers)' || true
  la-neuron --version
}

compiler_logs() {  # the end of each one that the report names, or that an artifact kept of a failed attempt
  local log
  for log in $(grep -o '<work>/[^ ]*/log-neuron-cc.txt' "$report" | sort -u) "$work"/artifact*/logs/*-failed-*; do
    log=${log/#<work>/$work}
    [[ ! -f $log ]] || tail --verbose --lines 40 "$log"
  done
}

if [[ ${INSTALL:-yes} != no && -z $chip ]]; then
  echo "This machine ($instance) is no inf2, trn1 or trn2, so nothing was installed. To go on anyway, set INSTALL=no." >&2
  exit 1
fi
[[ ! -s $report ]] || mv --backup=numbered "$report" "$work/report-earlier.txt"
mkdir -p "$work/tmp" && : >"$report" || exit 1
if [[ ${INSTALL:-yes} != no ]]; then
  step install "$root/scripts/install_neuron.sh" "$work/venv"
  PATH=$work/venv/bin:$PATH
fi
step machine describe
TMPDIR=$work/tmp step doctor la-neuron doctor
TMPDIR=$work/tmp step trial la-neuron doctor --compile --target "$target" "${flags[@]}"
if step compile la-neuron compile "$checkpoint" --target "$target" --out "$work/artifact" "${flags[@]}" "${lora[@]}" "${donor[@]}"; then
  step verify la-neuron verify "$work/artifact" "$checkpoint" "${lora[@]}"
  step bench la-neuron bench "$work/artifact" --workloads "${WORKLOADS:-picture,prompts,queue,screen,screen-again,labels}"
  compared=()
  for tp in 2 1; do
    other=$work/artifact-tp$tp
    if grep -q "\"tensor_parallel\": $tp," "$work/artifact/manifest.json"; then
      compared+=("$work/artifact")
    elif step "compile-tp$tp" la-neuron compile "$work/artifact" --out "$other" "${flags[@]}" --tp $tp; then
      step "verify-tp$tp" la-neuron verify "$other" "$checkpoint" "${lora[@]}"
      compared+=("$other")
    fi
  done
  ((${#compared[@]} == 0)) || step replicas python "$root/scripts/measure_replicas.py" "${compared[@]}"
fi
step logs compiler_logs
echo "Failed: ${failed[*]:-nothing}." | record
echo "Please read $report, and send it to us. It has all of the above, without paths, names and addresses."
((${#failed[@]} == 0))
