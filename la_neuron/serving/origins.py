"""Keeps other sites' pages from using a server that has no key, through the browser of someone who can reach it."""

import ipaddress
import re
from collections.abc import Mapping

from la_neuron.core.protocol import ForbiddenError
from la_neuron.core.settings import ServerOptions

PROBES = ("/ping", "/health")  # they tell nothing, and a load balancer may call them by any name
PRIVATE_DOMAINS = (".localhost", ".internal")  # nobody can register these, nor a name with no dot
FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host")


def check_origin(options: ServerOptions, on_loopback: bool, method: str, path: str, headers: Mapping[str, str]) -> None:
    allowed, origin, host = options.cors_origins.split(","), headers.get("origin"), headers.get("host", "").lower()
    if options.api_key or path in PROBES or "*" in allowed or (origin and origin in allowed):
        return
    # No page can set this header, and browsers send it only over HTTPS or to localhost, where no name is rebound.
    site = headers.get("sec-fetch-site")
    if origin and site != "same-origin" and _authority(origin) not in (host, headers.get("x-forwarded-host")):
        raise _refusal(f"pages of {origin!r:.100}", origin)
    # In DNS rebinding, a site points its own name at this machine, so its page passes for one of ours.
    names = {_name(each) for each in (options.host.lower(), *map(_authority, allowed))}
    if not on_loopback or _name(host) in names or not _may_be_rebound(_name(host)):
        return
    is_from_no_page = method == "POST" and not origin
    if not (any(each in headers for each in FORWARDING_HEADERS) and (site or is_from_no_page)):
        raise _refusal(f"requests for the host {host!r:.100}", origin or f"http://{host}")


def _authority(origin: str) -> str:
    return origin.lower().removeprefix("http://").removeprefix("https://")


def _name(authority: str) -> str:
    return re.sub(r":\d*$", "", authority).strip("[]")


def _may_be_rebound(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return "." in name and not name.endswith(PRIVATE_DOMAINS)
    return False


def _refusal(what: str, origin: str) -> ForbiddenError:
    return ForbiddenError(
        f"this server has no API key, so it refuses {what}. If that is yours, start the server with "
        f"--cors-origins {origin:.100}, or with --api-key"
    )
