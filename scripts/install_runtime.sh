#!/usr/bin/env bash
# Installs the Neuron runtime that suits a driver and the SDK of a Python environment. One that suits them is kept.
#   scripts/install_runtime.sh PYTHON [DRIVER]
# It is a step of install_neuron.sh and of compile/Dockerfile, which set apt up for it.
set -euo pipefail

packages=$("$1" - "${2:-}" <<'PYTHON'
import sys
from la_neuron.engine.backends.neuron import device
from la_neuron.engine.backends.neuron.pairing import series

if sys.argv[1] and not series(sys.argv[1]):
    sys.exit(f"A driver's version is written like 2.30.2.0, not {sys.argv[1]}. /sys/module/neuron/version has it.")
pairing = device.pairing(driver=sys.argv[1] or None)
print(*pairing.apt_arguments() or sys.exit(pairing.cure()))
PYTHON
)
read -ra packages <<<"$packages"
install=(apt-get install --yes "${packages[@]}")
if ((EUID == 0)); then "${install[@]}"; else sudo "${install[@]}"; fi
