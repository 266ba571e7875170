"""SAM 2 through transformers: from an image and its prompts to the logits of their masks."""

import os
import re
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from la_neuron.core.errors import CheckpointError, LaNeuronWarning, MissingPackageError, require
from la_neuron.core.results.masks import DEFAULT_SAM, Corners

# What Sam2Processor does with these takes three lines here, and it would need torchvision.
MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)

_lock = threading.Lock()


def sam_identity(model: str | os.PathLike[str]) -> str:
    """Tells models apart without loading them. A folder may be trained again under one name."""
    folder = Path(model).expanduser()
    if not os.path.isdir(folder):  # noqa: PTH112  (pathlib's raises on a long name)
        return str(model)
    files = [(each.name, each.stat().st_size, each.stat().st_mtime_ns) for each in folder.iterdir() if each.is_file()]
    return ascii((str(folder.resolve()), sorted(files)))


def load_sam(model: str | os.PathLike[str]) -> "Sam":
    """A folder, or a hub id with an optional @revision. It stays loaded."""
    with _lock:
        return _loaded(str(model), sam_identity(model))


@lru_cache(maxsize=2)
def _loaded(model: str, identity: str) -> "Sam":
    torch, transformers = (require(name, "masks", "Making masks") for name in ("torch", "transformers"))
    if not hasattr(transformers, "Sam2Model"):
        raise MissingPackageError(f"SAM 2 needs transformers 4.56 or later, not {transformers.__version__}")
    name, _, revision = model.partition("@") if identity == model else (str(Path(model).expanduser()), "", "")
    logs = transformers.logging
    verbosity = logs.get_verbosity()
    logs.set_verbosity_error()  # the published checkpoints hold a video model too, which it would report
    try:
        if identity == model and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
            raise ValueError("there is no such folder")
        config, _ = transformers.Sam2Config.get_config_dict(name, revision=revision or None)
        if config.get("model_type") not in ("sam2", "sam2_video"):
            raise ValueError(f"its model_type is {config.get('model_type')!r}")
        network, report = transformers.Sam2Model.from_pretrained(
            name, revision=revision or None, dtype=torch.float32, output_loading_info=True
        )
        if missing := report["missing_keys"]:  # they would be random
            raise ValueError(f"it lacks weights such as {min(missing)}")
    except Exception as cause:  # the errors of transformers and the hub share no base
        reason = str(cause).strip().partition("\n")[0].rstrip(".")
        raise CheckpointError(
            f"cannot load {model!r:.200} as SAM 2: {reason}. Give a folder, or a hub id such as {DEFAULT_SAM}"
        ) from None
    finally:
        logs.set_verbosity(verbosity)
    return Sam(torch, network.eval())


class Sam:
    def __init__(self, torch: Any, network: Any) -> None:
        self._torch, self._network = torch, network
        self._side: int = network.config.prompt_encoder_config.image_size
        self._device = "cuda" if torch.cuda.is_available() else "cpu"

    def encode(self, image: Image.Image) -> Any:
        square = np.asarray(image.resize((self._side, self._side), Image.Resampling.BILINEAR), np.float32)
        pixels = self._torch.from_numpy((square / 255 - MEAN) / DEVIATION).permute(2, 0, 1)[None]
        return self._run(lambda: self._network.get_image_embeddings(pixels.to(self._device)))

    def decode(self, embeddings: Any, prompts: Sequence[Corners]) -> np.ndarray:
        """Logits on a grid over the image, for boxes or for points, which are given in shares of its sides."""
        places = self._torch.tensor([prompts], dtype=self._torch.float32) * self._side
        are_points = len(prompts[0]) == 2  # a point may mean a part or the whole, so SAM offers three and rates them

        def best() -> np.ndarray:
            given = places.to(self._device)
            output = self._network(
                image_embeddings=[each.to(self._device) for each in embeddings],
                multimask_output=are_points,
                **({"input_points": given[:, :, None]} if are_points else {"input_boxes": given}),
            )
            return output.pred_masks[0, range(len(prompts)), output.iou_scores[0].argmax(-1)].cpu().numpy()

        return self._run(best)

    def _run(self, step: Callable[[], Any]) -> Any:
        """A detector takes nearly all of its GPU's memory, so SAM may have to do without."""
        with _lock, self._torch.inference_mode():
            try:
                if self._network.device.type != self._device:
                    self._network.to(self._device)
                return step()
            except RuntimeError as cause:  # cuBLAS and cuDNN have their own words for a lack of memory
                if self._device == "cpu":
                    raise
                reason = str(cause).partition(".")[0]
            self._device = "cpu"
            self._network.to("cpu")
            warnings.warn(f"SAM runs on the CPU, as the GPU failed it: {reason:.200}", LaNeuronWarning, stacklevel=2)
            return step()
