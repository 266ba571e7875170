"""Every error and warning of the package. A message names the cause and the way out."""

import importlib
from importlib.util import find_spec
from types import ModuleType


class LaNeuronError(Exception):
    """The base of every error that la_neuron raises on purpose."""

    results: list[object] | None = None  # when one request of a batch failed: every request's result or error


class InputError(LaNeuronError, ValueError):
    """Something that the caller passed cannot be used."""


class ImageError(InputError):
    """The input is no image, or is past a limit."""


class PromptError(InputError):
    """The labels or the prompt are missing or too long."""


class SettingsError(InputError):
    """A setting is unknown or out of range."""


class ProfileError(InputError):
    """A bucket profile is malformed, or does not fit the model or the chip."""


class CheckpointError(LaNeuronError):
    """The checkpoint is missing, incomplete or another model's."""


class ArtifactError(LaNeuronError):
    """The compiled artifact is damaged or too new, or cannot be written."""


class StorageError(LaNeuronError):
    """The disk, the network or the credentials failed. What was written before still counts."""


class StreamError(LaNeuronError):
    """A stream or a camera cannot be opened, or no longer lets us in."""


class CompileError(LaNeuronError):
    """A graph could not be traced or compiled."""


class MissingPackageError(LaNeuronError, ImportError):
    """An optional package is needed and not installed."""


class PassError(LaNeuronError):
    """One pass of a graph failed. That fails one request, and the detector goes on."""


class NumericalError(PassError):
    """A pass gave NaN or infinity."""


class DeviceError(LaNeuronError):
    """The device is absent, busy or has failed. The detector cannot be used."""


class RequestCancelledError(LaNeuronError):
    """The request was cancelled, or its detector was closed."""


class LaNeuronWarning(UserWarning):
    """The call succeeded, with something that the caller should know."""


class NoticeWarning(LaNeuronWarning):
    """One of a result's `notices`."""


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional package, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as cause:
        name, folder = ("la-neuron-client", "./client") if _missing_for_engine() else ("la-neuron", ".")
        raise MissingPackageError(
            f"{purpose} needs the package {module.split('.')[0]} ({cause}). "
            f"Install the extra '{extra}', {name}[{extra}]: in a clone, pip install '{folder}[{extra}]'"
        ) from None


def require_engine() -> None:
    """la-neuron-client has all of this code, but not the packages that run a model."""
    if missing := _missing_for_engine():
        raise MissingPackageError(
            f"a model on this machine needs {', '.join(missing)}, which la-neuron-client leaves out. Run "
            "`pip uninstall la-neuron-client`, and then install la-neuron with the extras that its README lists: in a "
            "clone, pip install '.[xla,serve,mcp]'. If you meant a server, begin with http:// or sagemaker://"
        )


def _missing_for_engine() -> list[str]:
    return [name for name in ("torch", "tokenizers", "safetensors", "huggingface_hub") if not find_spec(name)]
