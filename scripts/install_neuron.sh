#!/usr/bin/env bash
# Installs the Neuron SDK on Ubuntu 24.04, and la-neuron with it in a new Python environment.
#   scripts/install_neuron.sh VENV
# A host that only compiles needs the runtime's library too. Only a Neuron instance gets the driver.
set -euo pipefail

venv=${1:?usage: scripts/install_neuron.sh VENV}
root=$(cd "$(dirname "$0")/.." && pwd)
repository=https://apt.repos.neuron.amazonaws.com
instance=$(cat /sys/devices/virtual/dmi/id/product_name 2>/dev/null || echo unknown)

# AWS's own images have the repository already, and apt refuses a second entry with another key.
if ! grep -qrs "^[^#]*$repository" /etc/apt/sources.list /etc/apt/sources.list.d; then
  key=/usr/share/keyrings/neuron.asc
  curl -fsSL $repository/GPG-PUB-KEY-AMAZON-AWS-NEURON.PUB | sudo tee $key >/dev/null
  echo "deb [signed-by=$key] $repository $(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release) main" |
    sudo tee /etc/apt/sources.list.d/neuron.list
fi

# torch-xla links to libpython, and the compiler to libarchive. The runtime is the SDK's own, even where it is older.
python=$(python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])')
packages=(python3-venv "libpython$python" libarchive13 'aws-neuronx-runtime-lib=2.30.*' 'aws-neuronx-collectives=2.30.*')
if [[ $instance =~ ^(inf|trn)[0-9] ]]; then
  packages+=(aws-neuronx-tools)
  # The newest driver: it serves older runtimes, and an older one may not build for this kernel.
  [[ -e /dev/neuron0 ]] || packages+=("linux-headers-$(uname -r)" aws-neuronx-dkms)
fi
# Goes on if this fails, as when the driver does not build: doctor can then say what is missing.
status=0
{ sudo apt-get update && sudo apt-get install --yes --allow-downgrades "${packages[@]}"; } || status=$?

python3 -m venv "$venv"
"$venv/bin/pip" install --no-cache-dir --requirement "$root/compile/requirements-neuron.txt" "$root"
exit $status
