"""Watching what is sent to S3."""

from botocore.client import BaseClient


def before_requests(monkeypatch, operation, then):
    """Calls `then` with the parameters of each such request, such as GetObject."""
    send = BaseClient._make_api_call

    def watched(client, name, parameters):
        if name == operation:
            then(dict(parameters))  # botocore changes its own
        return send(client, name, parameters)

    monkeypatch.setattr(BaseClient, "_make_api_call", watched)


def count_calls(monkeypatch, operation):
    """The parameters of each such request."""
    calls = []
    before_requests(monkeypatch, operation, calls.append)
    return calls
