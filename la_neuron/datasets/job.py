"""What is asked of every file in a run."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from la_neuron.datasets.lines import RunIdentity
from la_neuron.datasets.storage import Location, absolute, is_remote
from la_neuron.errors import InputError, SettingsError
from la_neuron.inputs.pages import Paging
from la_neuron.inputs.picture import Picture
from la_neuron.tasks.question import read_question
from la_neuron.tasks.settings import read_settings
from la_neuron.validation import validated

HASH_LETTERS = 16
SAME_TOKENS_EITHER_WAY = {"speculate"}


@dataclass(frozen=True)
class Job:
    """It names no file that holds a part of the question, so it can be sent to another machine."""

    task: str
    query: Any  # {class: phrase}, text, example images, or None
    settings: dict[str, Any]
    paging: Paging
    draw: Path | None

    def identity(self, weights: str) -> RunIdentity:
        if isinstance(self.query, list):
            query: Any = [(image.size, hashlib.sha256(image.tobytes()).hexdigest()) for image in self.query]
        else:
            query = self.query
        return RunIdentity(
            task=self.task,
            query=hashlib.sha256(json.dumps(query).encode()).hexdigest()[:HASH_LETTERS],
            weights=weights[:HASH_LETTERS],
            settings=read_settings(self.task, self.settings).model_dump(
                exclude_defaults=True, exclude=SAME_TOKENS_EITHER_WAY
            ),
            paging=self.paging,
        )


def read_job(task: str, query: Any, settings: Mapping[str, Any], draw: Location | None = None) -> Job:
    """Refuses everything that can be refused without a model. `settings` may hold `dpi` and `stride`."""
    question = read_question(task, query)
    paging = {name: value for name, value in settings.items() if name in Paging.model_fields}
    decoding = {name: value for name, value in settings.items() if name not in paging}
    read_settings(task, decoding)
    if task == "detect":
        query = {label.name: label.phrase for label in question.labels}
    elif task == "visual_prompt":
        query = [part.upright for part in question.fixed_wording or [] if isinstance(part, Picture)]
    if draw is not None and is_remote(str(draw)):
        raise InputError(f"drawings are written to a local folder, not to {draw}")
    folder = None if draw is None else Path(absolute(draw))
    return Job(task, query, decoding, validated(Paging, paging, SettingsError, "settings"), folder)


def refuse_other_run(saved: RunIdentity | None, wanted: RunIdentity, name: str) -> None:
    if saved == wanted:
        return
    if saved is None:
        raise InputError(f"{name} does not say how it was made, so it cannot be resumed. Choose another output file")
    changes = [f"another task ({saved.task})"] if saved.task != wanted.task else []
    changes += ["other labels or another prompt"] if saved.query != wanted.query else []
    changes += ["other weights"] if saved.weights != wanted.weights else []
    before, now = ({**each.settings, **each.paging.model_dump()} for each in (saved, wanted))
    settings = [
        f"{key} was {before.get(key, 'the default')}" for key in before | now if before.get(key) != now.get(key)
    ]
    changes += [f"other settings ({', '.join(settings):.300})"] if settings else []
    raise InputError(
        f"{name} was made with {' and '.join(changes)}. "
        "Resume it as it was begun, choose another output file, or delete it to start again"
    )
