"""`la-neuron mcp`."""

import argparse
import os
import signal
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

from la_neuron.cli.options import (
    add_flags,
    add_model_flags,
    add_server_flags,
    given,
    given_settings,
    open_client,
    open_detector,
    refuse_server_flags,
)
from la_neuron.client.client import is_server
from la_neuron.core.base_detector import BaseDetector
from la_neuron.core.errors import SettingsError, require, require_engine
from la_neuron.core.settings import EngineOptions, Paging, Settings
from la_neuron.core.threads import DaemonPool
from la_neuron.core.validation import validated
from la_neuron.datasets.runs.server_job import Job
from la_neuron.engine.artifact.manifest import checked_dtype
from la_neuron.engine.backends.registry import read_model_config
from la_neuron.engine.checkpoint.hub import locate
from la_neuron.engine.checkpoint.lora import ADAPTER_CONFIG
from la_neuron.serving.mcp.allowed_folders import Folders

SET_BY_THE_AGENT = ("region", "tile", "refine")
UNUSED = ("alternatives",)  # no reply holds tokens
PROBE_SECONDS = 3  # a wrong address or key shows sooner, and a server that is waking must not hold up the handshake


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument(
        "--folder", action="append", required=True, help="a folder whose files the tools may read; may be repeated"
    )
    add_server_flags(parser)
    parser.add_argument("--region", dest="aws_region", help=argparse.SUPPRESS)
    group = parser.add_argument_group("settings of every call")
    add_flags(group, Settings, *(name for name in Settings.model_fields if name not in SET_BY_THE_AGENT + UNUSED))
    add_flags(group, Paging, "dpi")


def run(arguments: argparse.Namespace) -> None:
    require("mcp.server.mcpserver", "mcp", "The MCP server")

    from la_neuron.serving.mcp.server import ToolServer
    from la_neuron.serving.mcp.tools import ModelLoader, Tools

    folders, settings = Folders(arguments.folder), given_settings(arguments)
    validated(Settings, settings, SettingsError, "settings")
    paging = validated(Paging, given(arguments, "dpi"), SettingsError, "settings")
    loader = ModelLoader(_checked_server(arguments) if is_server(arguments.model) else _checked_model(arguments))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the transport's read of stdin cannot be interrupted
    ToolServer(Tools(loader, folders, settings, paging)).run()
    if loader.is_loading:  # Python would wait for a download, or abort inside torch
        os._exit(0)


def _checked_model(arguments: argparse.Namespace) -> Callable[[], BaseDetector[Any]]:
    """Refuses what can be refused without the weights."""
    require_engine()
    refuse_server_flags(arguments)
    validated(EngineOptions, given(arguments, *EngineOptions.model_fields), SettingsError, "options")
    if arguments.dtype:
        checked_dtype(arguments.dtype)
    read_model_config(arguments.model)
    if arguments.lora:
        locate(arguments.lora, [ADAPTER_CONFIG])
    return lambda: open_detector(arguments)


def _checked_server(arguments: argparse.Namespace) -> Callable[[], BaseDetector[Any]]:
    client = open_client(arguments)
    probe = DaemonPool(1, "la-neuron-probe").submit(lambda: Job(client).first_reply)
    if wait([probe], PROBE_SECONDS).done:
        probe.result()
    return lambda: client
