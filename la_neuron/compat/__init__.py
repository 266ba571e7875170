"""The official code's interfaces, on this engine. docs/reference/official.md lists what differs."""

from la_neuron.compat.worker import LocateAnythingWorker

__all__ = ["LocateAnythingWorker"]
