"""How a request travels, and the plain way: HTTP."""

import json
import re
from collections.abc import Generator
from http.client import HTTPException, HTTPResponse
from typing import Protocol
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from la_neuron.errors import LaNeuronError, SettingsError
from la_neuron.serving.options import MIB, ServerOptions
from la_neuron.serving.refusals import ServerError, error_from

SILENCE_SECONDS = 3600  # the server's deadline is what ends a request; this is for a server that has vanished


class Transport(Protocol):
    payload_limit: int

    def send(self, body: bytes, stream: bool) -> Generator[bytes, None, None]:
        """Raises a refusal at once, before any part of the reply is asked for."""


def refusal(status: int, text: str | bytes) -> LaNeuronError:
    """The server's own error, or else whatever stands in front of it said."""
    try:
        record = json.loads(text)
        if isinstance(record["error"], str):
            return error_from({**record, "status": status})
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    said = text.decode(errors="replace") if isinstance(text, bytes) else text
    return error_from({"error": f"the server answered {status}: {' '.join(said.split()):.500}", "status": status})


class UrlTransport:
    payload_limit = ServerOptions.model_fields["max_body_mib"].default * MIB

    def __init__(self, url: str, api_key: str | None) -> None:
        if not re.fullmatch(r"https?://[!-~]+", url):
            raise SettingsError(f"a server's URL should look like http://localhost:8080, not {url!r:.80}")
        if api_key and not re.fullmatch(r"[!-~]+", api_key):
            raise SettingsError("an API key is visible ASCII, with no spaces or line breaks")
        self._url = url.rstrip("/").removesuffix("/invocations") + "/invocations"
        self._api_key = api_key

    def send(self, body: bytes, stream: bool) -> Generator[bytes, None, None]:
        try:
            request = Request(self._url, body, {"Content-Type": "application/json"})
            if self._api_key:
                request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
            return self._parts(urlopen(request, timeout=SILENCE_SECONDS))
        except HTTPError as refused:
            with refused:
                raise refusal(refused.code, refused.read(MIB)) from None
        except (OSError, HTTPException, ValueError) as cause:
            reason = getattr(cause, "reason", cause)
            raise ServerError(f"cannot reach {self._url}: {reason}. Is `la-neuron serve` running there?") from None

    def _parts(self, response: HTTPResponse) -> Generator[bytes, None, None]:
        with response:
            try:
                yield from iter(lambda: response.read1(MIB), b"")
            except (OSError, HTTPException) as cause:
                raise ServerError(f"the reply from {self._url} broke off: {cause!r}") from None
