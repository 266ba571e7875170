"""`la-neuron mcp URL`. The client is connected in this process, as tests/serving/test_mcp.py covers stdio."""

import asyncio
import json
import signal

from mcp import Client

from la_neuron.cli.commands import mcp
from la_neuron.client.transports import UrlTransport
from la_neuron.serving.mcp.server import ToolServer
from tests.support.recorded import SAMPLE
from tests.support.running import PATIENCE


def test_a_wrong_address_fails_at_once(cli, server, monkeypatch):
    monkeypatch.setattr(mcp, "PROBE_SECONDS", PATIENCE)
    status, _, errors = cli("mcp", f"{server.url}/wrong", "--folder", SAMPLE.parent)
    assert status == 1 and errors.startswith("error:")


def test_a_server_answers_in_a_stream_that_cancelling_can_close(cli, server, eager, monkeypatch):
    replies, streamed, send = [], [], UrlTransport.send

    async def session(tools):
        async with Client(tools) as client:
            replies.append(await client.call_tool("find_objects", {"image": SAMPLE.name, "labels": ["circle"]}))

    monkeypatch.setattr(ToolServer, "run", lambda tools: asyncio.run(session(tools)))
    monkeypatch.setattr(UrlTransport, "send", lambda *given: streamed.append(given[2]) or send(*given))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert cli("mcp", server.url, "--folder", SAMPLE.parent)[0] == 0
    boxes = [each["box"] for each in json.loads(replies[0].content[0].text)["detections"]]
    assert boxes == eager.detect(SAMPLE, ["circle"]).xyxy.round().tolist() != [] and any(streamed)
