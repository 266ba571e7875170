"""A client for a SageMaker endpoint or a server's URL. It needs no torch, and for a URL no boto3."""

from la_neuron.client.client import Client
from la_neuron.protocol import (
    BusyError,
    DeadlineError,
    ReplicaLostError,
    ServerError,
    TooLargeError,
    UnauthorizedError,
    UnavailableError,
)

__all__ = [
    "BusyError",
    "Client",
    "DeadlineError",
    "ReplicaLostError",
    "ServerError",
    "TooLargeError",
    "UnauthorizedError",
    "UnavailableError",
]
