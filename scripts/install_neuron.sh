#!/usr/bin/env bash
# Installs the Neuron SDK on Ubuntu 24.04, and la-neuron with it in a new Python environment.
#   [SDK=2.31.1] scripts/install_neuron.sh VENV
# A host that only compiles needs the runtime's library too. Only a Neuron instance gets the driver.
set -euo pipefail

venv=${1:?usage: scripts/install_neuron.sh VENV}
root=$(cd "$(dirname "$0")/.." && pwd)
repository=https://apt.repos.neuron.amazonaws.com
instance=$(cat /sys/devices/virtual/dmi/id/product_name 2>/dev/null || echo unknown)
requirements=$root/compile/requirements-neuron.txt
[[ ${SDK:-2.28.0} == 2.28.0 ]] || requirements=$root/compile/requirements-neuron-$SDK.txt
if [[ ! -f $requirements ]]; then
  echo "SDK should be 2.28.0 or 2.31.1, not $SDK." >&2
  exit 1
fi

# AWS's own images have the repository already, and apt refuses a second entry with another key.
if ! grep -qrs "^[^#]*$repository" /etc/apt/sources.list /etc/apt/sources.list.d; then
  key=/usr/share/keyrings/neuron.asc
  curl -fsSL $repository/GPG-PUB-KEY-AMAZON-AWS-NEURON.PUB | sudo tee $key >/dev/null
  echo "deb [signed-by=$key] $repository $(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release) main" |
    sudo tee /etc/apt/sources.list.d/neuron.list
fi

# torch-xla links to libpython, and the compiler to libarchive.
python=$(python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])')
packages=(python3-venv "libpython$python" libarchive13)
loaded_driver() { cat /sys/module/neuron/version 2>/dev/null; }
if [[ $instance =~ ^(inf|trn)[0-9] ]]; then
  [[ -x /opt/aws/neuron/bin/neuron-ls ]] || packages+=(aws-neuronx-tools)
  # A loaded driver is left alone. Otherwise it is the newest, as an older one may not build for this kernel.
  loaded_driver >/dev/null || packages+=("linux-headers-$(uname -r)" aws-neuronx-dkms)
fi
# Goes on if this fails, as when the driver does not build: doctor can then say what is missing.
status=0
{ sudo apt-get update && sudo apt-get install --yes "${packages[@]}"; } || status=$?

python3 -m venv "$venv"
"$venv/bin/pip" install --no-cache-dir --requirement "$requirements" "$root"

driver=$(loaded_driver || dpkg-query --show --showformat='${Version}' aws-neuronx-dkms 2>/dev/null || true)
"$root/scripts/install_runtime.sh" "$venv/bin/python" "$driver"
exit $status
