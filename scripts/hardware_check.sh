#!/usr/bin/env bash
# The one command for a fresh inf2, trn1 or trn2 on Ubuntu 24.04: install, doctor, a short trial of the compiler,
# the whole compile, verify, benchmark.
# It goes on past a failed step, and writes everything to a report that can be attached to a bug.
#   scripts/hardware_check.sh [CHECKPOINT [compile flags...]]
# INSTALL=no keeps the system's packages and the active Python environment as they are.
set -uo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
checkpoint=${1:-nvidia/LocateAnything-3B}
flags=("${@:2}")
work=${WORK:-$PWD/hardware-check}
report=$work/report.txt
instance=$(cat /sys/devices/virtual/dmi/id/product_name 2>/dev/null || echo unknown)
[[ $instance =~ ^(inf2|trn1|trn2) ]] && chip=${BASH_REMATCH[1]} || chip=
target=${TARGET:-${chip:-inf2}}
failed=()
export PATH=$PATH:/opt/aws/neuron/bin

trial_flags=()  # the trial has no weights, so it takes every flag but the two that name some
for ((at = 0; at < ${#flags[@]}; at++)); do
  case ${flags[at]} in
    --lora | --reuse-graphs) ((at += 1)) ;;
    --lora=* | --reuse-graphs=*) ;;
    *) trial_flags+=("${flags[at]}") ;;
  esac
done

step() {
  local name=$1 status
  shift
  SECONDS=0
  echo "== $name" | tee -a "$report"
  (set -e; "$@") 2>&1 | tee -a "$report"
  status=${PIPESTATUS[0]}
  echo "== $name: exit $status after $SECONDS s" | tee -a "$report"
  ((status == 0)) || failed+=("$name")
}

describe() {
  echo "$instance, $(uname -sr), $(nproc) processors"
  free -h
  neuron-ls || true
  la-neuron --version
  python -m pip list 2>/dev/null | grep -iE 'neuron|torch|transformers' || true
}

if [[ ${INSTALL:-yes} != no && -z $chip ]]; then
  echo "This machine ($instance) is no inf2, trn1 or trn2, so nothing was installed. To go on anyway, set INSTALL=no." >&2
  exit 1
fi
mkdir -p "$work" && : >"$report" || exit 1
if [[ ${INSTALL:-yes} != no ]]; then
  step install "$root/scripts/install_neuron.sh" "$work/venv"
  PATH=$work/venv/bin:$PATH
fi
step machine describe
step doctor la-neuron doctor
step trial la-neuron doctor --compile --target "$target" "${trial_flags[@]}"
step compile la-neuron compile "$checkpoint" --target "$target" --out "$work/artifact" "${flags[@]}"
if [[ ${failed[*]} != *compile* ]]; then
  step verify la-neuron verify "$work/artifact" "$checkpoint"
  step bench la-neuron bench "$work/artifact" --workloads "${WORKLOADS:-picture,prompts,queue,screen,screen-again,labels}"
fi
echo "Failed: ${failed[*]:-nothing}. The report: $report" | tee -a "$report"
((${#failed[@]} == 0))
