"""A client for a SageMaker endpoint or a server's URL. It needs no torch, and for a URL no boto3."""

from la_neuron.client.call import RemoteCall
from la_neuron.client.client import Client
from la_neuron.core.aws import AwsError
from la_neuron.core.protocol import (
    BusyError,
    DeadlineError,
    ReplicaLostError,
    ServerError,
    TooLargeError,
    UnauthorizedError,
    UnavailableError,
)

__all__ = [
    "AwsError",
    "BusyError",
    "Client",
    "DeadlineError",
    "RemoteCall",
    "ReplicaLostError",
    "ServerError",
    "TooLargeError",
    "UnauthorizedError",
    "UnavailableError",
]
