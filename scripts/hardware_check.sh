#!/usr/bin/env bash
# The one command for a fresh inf2 or trn1 on Ubuntu 24.04: install, doctor, compile, verify, benchmark.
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
target=${TARGET:-$([[ $instance == trn1* ]] && echo trn1 || echo inf2)}
failed=()
export PATH=$PATH:/opt/aws/neuron/bin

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

install_driver() {
  local repository=https://apt.repos.neuron.amazonaws.com key=/usr/share/keyrings/neuron.asc
  curl -fsSL $repository/GPG-PUB-KEY-AMAZON-AWS-NEURON.PUB | sudo tee $key >/dev/null
  echo "deb [signed-by=$key] $repository $(. /etc/os-release && echo "$VERSION_CODENAME") main" |
    sudo tee /etc/apt/sources.list.d/neuron.list
  sudo apt-get update
  sudo apt-get install -y "linux-headers-$(uname -r)" python3-venv aws-neuronx-tools \
    'aws-neuronx-dkms=2.26.*' 'aws-neuronx-runtime-lib=2.30.*' 'aws-neuronx-collectives=2.30.*'
}

install_packages() {
  python3 -m venv "$work/venv"
  "$work/venv/bin/pip" install --requirement "$root/compile/requirements-neuron.txt" "$root"
}

describe() {
  echo "$instance, $(uname -sr), $(nproc) processors"
  free -h
  neuron-ls || true
  la-neuron --version
  python -m pip list 2>/dev/null | grep -iE 'neuron|torch|transformers' || true
}

if [[ ${INSTALL:-yes} != no && $instance != inf2* && $instance != trn1* ]]; then
  echo "This machine ($instance) is no inf2 or trn1, so nothing was installed. To go on anyway, set INSTALL=no." >&2
  exit 1
fi
mkdir -p "$work" && : >"$report" || exit 1
if [[ ${INSTALL:-yes} != no ]]; then
  [[ -e /dev/neuron0 ]] || step driver install_driver
  step packages install_packages
  PATH=$work/venv/bin:$PATH
fi
step machine describe
step doctor la-neuron doctor
step compile la-neuron compile "$checkpoint" --target "$target" --out "$work/artifact" "${flags[@]}"
if [[ ${failed[*]} != *compile* ]]; then
  step verify la-neuron verify "$work/artifact" "$checkpoint"
  step bench la-neuron bench "$work/artifact" --workloads "${WORKLOADS:-picture,prompts,queue,screen,screen-again,labels}"
fi
echo "Failed: ${failed[*]:-nothing}. The report: $report" | tee -a "$report"
((${#failed[@]} == 0))
