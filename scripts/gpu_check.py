"""Replays the official code's recorded answers on a real card, in float32. `make gpu-check` runs it.

python -m scripts.gpu_check [DEVICE]
"""

import json
import sys
import warnings
from pathlib import Path

from la_neuron import LaNeuronError, NeuronDetector, demo
from la_neuron.core.errors import DeviceError, NoticeWarning

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"
TOGETHER = 32


def main(device: str = "cuda") -> int:
    warnings.simplefilter("ignore", NoticeWarning)
    cases = [json.loads(line) for line in (FIXTURES / "generations.jsonl").read_text(encoding="utf-8").splitlines()]
    requests = [(FIXTURES / case["image"], case["prompt"], case["settings"] | {"guards": False}) for case in cases]
    failures = 0
    for slots in (1, TOGETHER):
        with NeuronDetector.from_checkpoint(
            demo.CHECKPOINT, device, dtype="float32", max_patches=4096, slots=slots
        ) as detector:
            if not detector.engine.backend.name.startswith("cuda"):
                raise DeviceError(f"the CUDA back end did not load, so there is nothing to check: this is {detector}")
            results = detector.predict_batch(requests, progress=False)
        wrong = [case["case"] for case, each in zip(cases, results, strict=True) if each.token_ids != case["token_ids"]]
        print(f"{detector}: {len(cases) - len(wrong)} of {len(cases)} recorded answers are exact", *wrong)
        failures += len(wrong)
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except LaNeuronError as error:
        sys.exit(f"error: {error}")
