"""The optional API key."""

import secrets
from collections.abc import Mapping

from la_neuron.serving.refusals import UnauthorizedError


def check_key(key: str | None, headers: Mapping[str, str]) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if key and not (scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode(), key.encode())):
        raise UnauthorizedError("the API key is missing or wrong. Send the header Authorization: Bearer <key>")
