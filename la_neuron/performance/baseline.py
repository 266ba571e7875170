"""Times the code that a checkpoint carries, one request after another, as the official worker calls it."""

import contextlib
import sys
import time
from typing import Any

from la_neuron.errors import CheckpointError
from la_neuron.performance.timing import Run, Timing, Trial, peak_bytes
from la_neuron.performance.workloads import WORKLOADS, Request
from la_neuron.tasks.question import OPENINGS
from la_neuron.tasks.settings import read_settings


class OwnCode:
    """The only place in the package that runs a checkpoint's code, and only `bench --baseline` leads here."""

    def __init__(self, checkpoint: str, dtype: str, device: str) -> None:
        import torch
        from transformers import AutoModel, AutoProcessor

        self._dtype, self._device = getattr(torch, dtype), device
        try:
            self._processor = AutoProcessor.from_pretrained(checkpoint, trust_remote_code=True)
            model = AutoModel.from_pretrained(checkpoint, dtype=self._dtype, trust_remote_code=True)
        except (OSError, ImportError, ValueError) as cause:
            raise CheckpointError(
                f"the baseline needs a checkpoint that carries its code, and that code's packages: {cause}"
            ) from None
        self._model = model.to(device).eval()

    def answer(self, request: Request, given: dict[str, Any]) -> str:
        import torch

        image, labels = request
        text = f"{OPENINGS['detect']}{'</c>'.join(labels)}."
        turn = {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": text}]}
        prompt = self._processor.py_apply_chat_template([turn], tokenize=False, add_generation_prompt=True)
        inputs = dict(self._processor(text=[prompt], images=[image], return_tensors="pt").to(self._device))
        inputs["pixel_values"] = inputs["pixel_values"].to(self._dtype)
        names = {"generation_mode", "temperature", "top_p", "top_k", "repetition_penalty", "max_new_tokens"}
        settings = read_settings("detect", given).model_dump(include=names)
        with torch.no_grad():
            return self._model.generate(**inputs, **settings, tokenizer=self._processor.tokenizer, use_cache=True)


def time_baseline(checkpoint: str, dtype: str, device: str, trials: list[Trial]) -> Run:
    with contextlib.redirect_stdout(sys.stderr):
        code = OwnCode(checkpoint, dtype, device)
        code.answer(WORKLOADS["picture"]().requests[0], {"max_new_tokens": 1})
        return Run(f"the code in {checkpoint}, {dtype}", [_time_trial(code, trial) for trial in trials], peak_bytes())


def _time_trial(code: OwnCode, trial: Trial) -> Timing:
    workload, timing = WORKLOADS[trial.workload](), Timing()
    for _ in range(trial.repeats):
        started = time.perf_counter()
        timing.answers += [code.answer(request, trial.settings) for request in workload.requests]
        timing.seconds.append(time.perf_counter() - started)
    return timing
