"""Takes up a result file where it was left."""

import warnings
from collections.abc import Iterator
from dataclasses import replace

from la_neuron.datasets.catalogue import Catalogue
from la_neuron.datasets.job import refuse_other_run
from la_neuron.datasets.lines import Line, RunIdentity
from la_neuron.datasets.result_file import ResultFile
from la_neuron.errors import LaNeuronWarning
from la_neuron.progress import progress_bar


def resume(output: ResultFile, catalogue: Catalogue, identity: RunIdentity, progress: bool) -> None:
    """Tells the catalogue what is done. The file then has no torn line, and none that this run will write again."""
    lines = 0
    for line in output.saved_lines():
        refuse_other_run(line.origin.run, identity, output.name)
        if line.result is not None and line.origin.sha256:
            catalogue.add_saved(line.origin)
        lines += 1
    with progress_bar(None, "Checking finished files", progress and lines > 0) as bar:
        catalogue.match_saved(bar.update)
    if output.needs_mending or any(_updated(line, catalogue) is not line for line in output.saved_lines()):
        output.rewrite(_kept_lines(output, catalogue))


def _kept_lines(output: ResultFile, catalogue: Catalogue) -> Iterator[Line]:
    changed = None
    for line in output.saved_lines():
        if updated := _updated(line, catalogue):
            yield updated
        elif line.result is not None:
            changed = line.origin.image
    if changed:
        message = f"files that have changed since their lines were written, such as {changed!r}, are done again"
        warnings.warn(message, LaNeuronWarning, stacklevel=2)


def _updated(line: Line, catalogue: Catalogue) -> Line | None:
    home = catalogue.present_home(line.origin)
    if home is None:
        return None
    return (
        line if home.path == line.origin.path else replace(line, origin=line.origin.model_copy(update=home._asdict()))
    )
