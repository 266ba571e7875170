"""For each stage of a run, starts one in FOLDER/STAGE and kills it there: python -m tests.support.killed_runs FOLDER"""

import os
import signal
import sys
from pathlib import Path

from la_neuron import detect_dataset
from la_neuron.core.storage.text import json_line
from la_neuron.datasets.runs import resume, runner
from la_neuron.datasets.saved import result_file
from tests.support.folders import grey_reader, write_mixed_folder
from tests.support.scripted import tiny

# The function, and the call of it that never returns.
STAGES = {
    "listing": (resume.ResumeIndex, "names", 3),
    "loading": (runner.DetectorRunner, "start", 1),
    "reading": (runner, "content_hash", 5),
    "drawing": (Path, "replace", 2),
    "between lines": (result_file.LineStream, "append", 3),
    "within a line": (result_file.LineStream, "append", 2),
    "within a video": (result_file.LineStream, "append", 6),
    "before the last page": (result_file.LineStream, "append", 9),
    "rewriting after a move": (result_file, "amended", 4),
}


def run_until_killed(stage, folder):
    detector, out = grey_reader(), folder / "results.jsonl"
    if stage == "rewriting after a move":
        detect_dataset(detector, write_mixed_folder(folder / "old"), "cat", out=out, draw=folder / "drawn")
        (folder / "old").rename(folder / "data")
    else:
        write_mixed_folder(folder / "data")
    owner, name, fatal_call = STAGES[stage]
    original, calls = getattr(owner, name), []

    def dying(*arguments):
        calls.append(None)
        if len(calls) == fatal_call:
            if stage == "within a line":
                arguments[0]._stream.write(json_line(arguments[1].to_dict())[:200])
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments)

    setattr(owner, name, dying)
    detect_dataset(detector, folder / "data", "cat", out=out, draw=folder / "drawn")


if __name__ == "__main__":
    tiny()  # loaded once, before any thread, so that each child starts at once
    for stage in STAGES:
        if (child := os.fork()) == 0:
            run_until_killed(stage, Path(sys.argv[1]) / stage)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL, stage
