"""How a request travels, and its way to a server's URL."""

import base64
import os
import re
import ssl
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from functools import cache
from urllib.request import getproxies, proxy_bypass

import httpx

from la_neuron.core.errors import LaNeuronError, SettingsError
from la_neuron.core.protocol import ServerError, UnavailableError, error_from
from la_neuron.core.settings import MIB, ServerOptions, checked_api_key
from la_neuron.core.urls import without_secrets
from la_neuron.version import __version__

CONNECT_SECONDS = 30
KEEP_ALIVE_SECONDS = 30  # well under the server's 75 and a load balancer's 60, so neither closes one that is in use
SILENCE_SECONDS = 3600  # the server's deadline is what ends a request; this is for a server that has vanished
QUOTED_LETTERS = 5000  # of a proxy's page, before its spaces are joined
HEADERS = {"content-type": "application/json", "accept-encoding": "gzip", "user-agent": f"la-neuron/{__version__}"}
PATIENCE = {"timeout": httpx.Timeout(SILENCE_SECONDS, connect=CONNECT_SECONDS).as_dict()}

Lines = Generator[str, None, None]
Pause = Callable[[float], None]  # it raises if the call is cancelled meanwhile


class Transport(ABC):
    payload_limit: int
    may_take_more = False  # than `payload_limit`, which then holds only once a request has been refused
    can_stream = True
    requests_per_slot = 2  # in flight, so that a slot never waits for the network
    clearing_seconds = 0  # that a cancelled request needs to remove what it stored

    @abstractmethod
    def send(self, body: bytes, stream: bool, pause: Pause) -> Lines:
        """The reply's lines. An error status raises at once, before any of them is asked for."""

    def successor(self, error: LaNeuronError) -> "Transport | None":
        """The transport to use instead, if the error shows that this is the wrong one."""
        return None


def error_of(reply: httpx.Response) -> LaNeuronError:
    """The server's own error, or else whatever stands in front of it said."""
    said = f"it redirects to {reply.headers['location']}" if reply.has_redirect_location else reply.text
    shown = " ".join(map(without_secrets, said[:QUOTED_LETTERS].split()))  # a proxy may repeat the URL
    record = {"error": f"the server answered {reply.status_code}: {shown:.500}"}
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        if isinstance(reply.json()["error"], str):
            record = reply.json()
    error = error_from(record | {"status": reply.status_code})
    if isinstance(error, ServerError) and (seconds := reply.headers.get("retry-after", "")).isdecimal():
        error.retry_after = float(seconds)
    return error


@cache
def _connections(process: int, proxy: str | None) -> httpx.HTTPTransport:
    """One pool of kept-alive connections for each process, so that a `Client` can be pickled and forked.

    An `httpx.Client` would log each URL with its secrets, and share its cookies among all of ours.
    """
    return httpx.HTTPTransport(
        verify=ssl.create_default_context(),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=KEEP_ALIVE_SECONDS),
        proxy=proxy,
    )


def _proxy_for(url: httpx.URL) -> str | None:
    proxy = None if proxy_bypass(url.netloc.decode()) else getproxies().get(url.scheme)
    return proxy and (proxy if "://" in proxy else f"http://{proxy}")


def _parsed(url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, ValueError):  # their messages may quote a piece of a password
        is_split = re.match(r"https?://[^/?#@]*:[^/?#@]*[/?#][^=]*@", url)  # "ann:12/34@host" is not the host ann
        if re.fullmatch(r"https?://[!-~]+", url) and not is_split and (parsed := httpx.URL(url)).host:
            return parsed
    hint = ". In a password, percent-encode any space, /, ? or #" if "@" in url else ""
    raise SettingsError(
        f"a server's URL should look like http://localhost:8080, not {without_secrets(url)!r:.80}{hint}"
    )


class UrlTransport(Transport):
    payload_limit = ServerOptions().max_body_mib * MIB
    may_take_more = True

    def __init__(self, url: str, api_key: str | None) -> None:
        given = _parsed(url)
        path, mark, query = given.raw_path.partition(b"?")
        route = path.rstrip(b"/").removesuffix(b"/invocations") + b"/invocations" + mark + query
        self._url = given.copy_with(userinfo=b"", raw_path=route)
        self._name = without_secrets(url)
        self._was_reached = False
        self._headers = dict(HEADERS)
        if api_key:
            self._headers["authorization"] = f"Bearer {checked_api_key(api_key)}"
        if given.userinfo:
            credentials = base64.b64encode(f"{given.username}:{given.password}".encode())
            self._headers["authorization"] = f"Basic {credentials.decode()}"

    def send(self, body: bytes, stream: bool, pause: Pause) -> Lines:
        proxy = _proxy_for(self._url)
        try:
            request = httpx.Request("POST", self._url, content=body, headers=self._headers, extensions=PATIENCE)
            reply = _connections(os.getpid(), proxy).handle_request(request)
            self._was_reached = True
            if reply.is_success:
                return self._lines(reply)
            with closing(reply):
                reply.read()
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as cause:
            # A server that has answered before may be restarting. Otherwise the address is most likely wrong.
            is_away = self._was_reached and isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout)
            kind = UnavailableError if is_away else ServerError
            way = f" through the proxy {without_secrets(proxy)}" if proxy else ""
            advice = "To go directly, add its host to no_proxy" if proxy else "Is `la-neuron serve` running there?"
            raise kind(f"cannot reach {self._name}{way}: {cause}. {advice}") from None
        if reply.status_code == 404 and "/v1/" in self._url.path:  # not refused sooner, as a proxy's prefix may be /v1
            raise SettingsError(
                f"there is no route /invocations under {self._name}. "
                "Leave out /v1 and what follows it, which only OpenAI's clients need"
            )
        raise error_of(reply)

    def _lines(self, reply: httpx.Response) -> Lines:
        with closing(reply):
            try:
                yield from reply.iter_lines()
            except httpx.HTTPError as cause:
                raise ServerError(f"the reply from {self._name} broke off: {cause}") from None
