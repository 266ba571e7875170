"""A server reads deep images and animations as a local detector does, and its notices reach the caller."""

import numpy as np
from PIL import Image

from la_neuron.client import Client
from tests.support.depths import in_bits, png, tiff
from tests.support.media import greys
from tests.support.recorded import SAMPLE, SHAPES
from tests.support.running import saved


def test_deep_images(server, eager):
    values = in_bits(np.asarray(Image.open(SAMPLE).convert("RGB").reduce(2)), 12)
    expected = eager.detect(values, SHAPES)
    assert "stretched" in expected.notices[0]
    reply = server.ask(tiff(values.astype(np.float32)), labels=SHAPES).json()
    assert (reply["token_ids"], reply["notices"]) == (expected.token_ids, expected.notices)
    for source in (png(values), tiff(values), values):  # only the first is sent as it is
        result = Client(server.url).detect(source, SHAPES)
        assert (result.token_ids, result.notices) == (expected.token_ids, expected.notices)


def test_an_animation_gets_a_notice(server):
    first, second = greys(2)
    reply = server.ask(saved(first, "GIF", save_all=True, append_images=[second]), labels=SHAPES, max_new_tokens=8)
    assert "only one of the file's frames" in reply.json()["notices"][0]
