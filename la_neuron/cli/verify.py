import argparse

from la_neuron.cli.tables import table
from la_neuron.demo import LABELS, sample_requests
from la_neuron.diagnosis.verify import Verification, verify


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="ARTIFACT")
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="the folder or hub id that it was compiled from")
    parser.add_argument("images", metavar="IMAGE", nargs="*", help="default: a few pictures of shapes")
    parser.add_argument("--labels", default=",".join(LABELS), help="what to find in them, separated by commas")
    parser.add_argument("--lora", metavar="ADAPTER", help="the adapter that was merged when compiling")
    parser.add_argument("--cores", help="the NeuronCores to use, such as 2-3")


def run(arguments: argparse.Namespace) -> int:
    requests = [(image, arguments.labels) for image in arguments.images] or sample_requests()
    report = verify(arguments.artifact, arguments.checkpoint, requests, arguments.lora, arguments.cores, progress=True)
    print(describe(report))
    return 1 if report.faults else 0


def describe(report: Verification) -> str:
    limits = report.limits
    rows: list[list[object]] = [
        ["tensors that differ", len(report.differing_weights), 0],
        *(
            [
                f"{graph}: relative {'feature' if graph.startswith('vision') else 'logit'} error",
                f"{error:.1e}",
                limits.error,
            ]
            for graph, error in report.errors.items()
        ),
        ["largest logit error", f"{report.largest_logit_error:.1e}", ""],
        [f"token agreement over {report.rows} rows", f"{report.token_agreement:.3f}", limits.token_agreement],
        ["near-ties flipped", report.near_ties, ""],
        ["identical answers", f"{report.same_answers} of {report.answers}", ""],
        ["mean box IoU", f"{report.box_iou:.3f}", limits.box_iou],
    ]
    verdict = "PASSED"
    if report.faults:
        verdict = (
            f"FAILED: {'; '.join(report.faults[:4])}. Compiling with --layers 1, 2, 4... shows where numbers stray."
        )
    return f"{table(['against the float32 eager model', 'found', 'limit'], rows)}\n\n{verdict}"
