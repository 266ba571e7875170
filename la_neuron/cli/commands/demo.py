"""`la-neuron demo`."""

import argparse
import tempfile
from importlib.util import find_spec
from pathlib import Path

from la_neuron import demo
from la_neuron.cli.tables import result_table
from la_neuron.core.errors import InputError, require_engine
from la_neuron.core.storage.s3 import refuse_remote
from la_neuron.engine.compile import compile_model
from la_neuron.engine.detector import NeuronDetector
from la_neuron.engine.profiles import Profile

# Just the graphs that the sample picture needs: each takes this CPU a second or two to prepare.
DEMO_BUCKETS = Profile(patches=(1024,), context_rows=(320,), cache_length=(512,), answer_tokens=128)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("demo.png"), help="the drawing to write (default demo.png)")


def run(arguments: argparse.Namespace) -> None:
    require_engine()
    refuse_remote(arguments.out, "--out")
    if arguments.out.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise InputError(f"--out should name a .png, .jpg or .webp file, not {arguments.out}")
    with _demo_detector() as detector:
        result = detector.detect(demo.SAMPLE_PICTURE, demo.LABELS)
    print(f"\nAsked for {', '.join(demo.LABELS)}, the only things that the demo model knows:\n")
    print(result_table(result))
    result.save(arguments.out)
    print(f"\n{len(result.token_ids)} tokens in {result.stats.forward_passes} passes. Drawing: {arguments.out}")


def _demo_detector() -> NeuronDetector:
    if find_spec("torch_xla") is None:
        print(
            "torch-xla is not installed (the extra 'xla' brings it, on Linux x86-64 only), "
            "so the demo model runs eagerly, in plain PyTorch."
        )
        return NeuronDetector.from_checkpoint(demo.CHECKPOINT)
    print("Compiling the demo model for this CPU.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        artifact = compile_model(demo.CHECKPOINT, Path(folder) / "artifact", buckets=DEMO_BUCKETS)
        return NeuronDetector(artifact, progress=True)
