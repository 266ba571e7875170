"""Late imports of optional packages."""

import importlib
from types import ModuleType

from la_neuron.errors import MissingPackageError


def require(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as cause:
        raise MissingPackageError(
            f"{purpose} needs the package {module.split('.')[0]} ({cause}). "
            f"Install the extra '{extra}', la-neuron[{extra}]: in a clone, pip install '.[{extra}]'"
        ) from None
