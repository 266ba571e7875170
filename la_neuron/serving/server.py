"""Runs the front and its replicas until a signal ends them."""

import asyncio
import ipaddress
import logging
import signal
import socket

import uvicorn

from la_neuron.serving.app import build_app
from la_neuron.serving.layout import Layout
from la_neuron.serving.logs import log, log_as_json
from la_neuron.serving.options import ServerOptions
from la_neuron.serving.refusals import ServerError
from la_neuron.serving.service import Service

KEEP_ALIVE_SECONDS = 75  # longer than a load balancer's 60, so that it is never we who close a connection it reuses


def serve(layout: Layout, options: ServerOptions) -> None:
    """On SIGTERM or Ctrl-C it takes no more requests, finishes those it has, and returns."""
    with _listen(options.host, options.port) as listener:
        log_as_json()
        host, port = listener.getsockname()[:2]
        log("listening", url=f"http://{f'[{host}]' if ':' in host else host}:{port}")
        if not (options.api_key or ipaddress.ip_address(host).is_loopback):
            log("no API key: whoever can reach this port may use the model", logging.WARNING)
        asyncio.run(_run(Service(layout, options), listener))
    log("stopped")


def _listen(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is found at once and /ping can say why it waits."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as cause:
        reason = str(cause.strerror).partition(" (while")[0]
        raise ServerError(f"cannot listen on {host}:{port}: {reason}. Choose another --host or --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply's body waits 40 ms for its head
    return listener


async def _run(service: Service, listener: socket.socket) -> None:
    config = uvicorn.Config(
        build_app(service), log_config=None, access_log=False, lifespan="off", timeout_keep_alive=KEEP_ALIVE_SECONDS
    )
    server = uvicorn.Server(config)
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises its signal again when it has drained
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    replicas = asyncio.create_task(service.pool.run())
    replicas.add_done_callback(lambda _: setattr(server, "should_exit", True))
    try:
        await server.serve([listener])
    finally:
        replicas.cancel()
        await asyncio.wait([replicas])
    if not replicas.cancelled():
        replicas.result()
