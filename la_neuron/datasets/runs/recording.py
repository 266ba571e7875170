"""A run on a live source: a line for each frame that was searched, and its drawing. Nothing of it can be resumed."""

from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from datetime import datetime, timezone

from la_neuron.client.client import Client
from la_neuron.core.errors import InputError, SettingsError
from la_neuron.core.live.feed import Feed
from la_neuron.core.live.sources import Source
from la_neuron.core.live.watching import Pace, watched
from la_neuron.datasets.runs.drawings import prepare_folder, save_drawing
from la_neuron.datasets.runs.runner import RunSpec, as_runner
from la_neuron.datasets.saved.result_file import STANDARD_OUTPUT, Changes, Line, Origin, Output, open_result_file
from la_neuron.datasets.saved.result_folder import is_result_folder
from la_neuron.engine.detector import NeuronDetector


def recorded(
    open_detector: Callable[[], NeuronDetector | Client], source: Source, spec: RunSpec, pace: Pace, out: str | None
) -> Generator[Line, None, None]:
    """Each line, once it is saved. The model is loaded last, so that a wrong address or output shows at once."""
    if out not in (None, STANDARD_OUTPUT) and is_result_folder(out, False):
        raise SettingsError(f"--out {out} is a folder, and a stream's results go to one file")
    with ExitStack() as stack:
        feed = stack.enter_context(closing(Feed(source)))
        output = None if out is None else stack.enter_context(open_result_file(out))
        first_id = _prepare(output) if isinstance(output, Output) else 1
        feed.take()
        prepare_folder(spec.draw)
        detector = open_detector()
        stack.callback(detector.close)
        runner = as_runner(detector)
        run = spec.as_run(runner.weights(), runner.variant(None)) if output else None
        results = watched(
            feed, lambda frame: detector.run(frame, spec.parsed, spec.task, **spec.settings), pace, first_id
        )
        began = ""
        for result in stack.enter_context(closing(results)):
            # Each run is a video of its own in a data set, named for the time of its first frame.
            began = began or f"{datetime.fromtimestamp(result.timestamp or 0, timezone.utc):%Y%m%dT%H%M%S.%fZ}"
            name = f"{source.name} at {began}"
            origin = Origin(image=name, path=name, live_source=source.name, frame=result.frame, seconds=result.seconds)
            line = Line(origin, result)
            if spec.draw:
                save_drawing(line, None, spec.draw, began)
            if output and run:
                output.append(run.stamped(line, None, None))
            yield line


def _prepare(output: Output) -> int:
    """Drops a line that a kill has torn, and returns the first track id that the file does not have."""
    last = 0
    for _, line in output.saved_lines():
        if line.origin.live_source is None:
            raise InputError(f"{output.name} holds the results of files. Give the stream an output of its own")
        last = max([last, *(each.track_id or 0 for each in line.result or ())])
    output.amend(Changes([]))
    return last + 1
