"""`la-neuron verify`."""

import argparse

from la_neuron.cli.tables import table
from la_neuron.cli.tools.verify import GraphCheck, Limits, Verification, verify
from la_neuron.demo import LABELS
from la_neuron.engine.graphs import Graph


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="ARTIFACT", help="the artifact to check")
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="the checkpoint that it was compiled from")
    parser.add_argument(
        "images", metavar="IMAGE", nargs="*", help="your own images to compare on, beside a few built-in ones"
    )
    parser.add_argument("--labels", default=",".join(LABELS), help="what to find in them, separated by commas")
    parser.add_argument("--lora", metavar="ADAPTER", help="the adapter that was merged when compiling")
    parser.add_argument("--cores", help="the NeuronCores to use, such as 2-3")


def run(arguments: argparse.Namespace) -> int:
    requests = [(image, arguments.labels) for image in arguments.images]
    report = verify(arguments.artifact, arguments.checkpoint, requests, arguments.lora, arguments.cores, progress=True)
    print(_verification_table(report))
    return 1 if report.faults else 0


def _verification_table(report: Verification) -> str:
    limits = report.limits
    graphs = [_graph_row(graph, check, limits) for graph, check in report.graphs.items()]
    graphs.append(["limit", limits.probe_error, limits.summary_error, limits.probe_error, 0, limits.image_error, ""])
    header = ["graph", "output error", "summary error", "cache error", "misplaced", "on the images", "verdict"]
    compared = sum(check.failure is None for check in report.graphs.values())
    rows: list[list[object]] = [
        ["graphs compared", f"{compared} of {len(report.graphs)}", "all"],
        ["tensors that differ", len(report.differing_weights), 0],
        [f"token agreement over {len(report.gaps)} rows", f"{report.token_agreement:.3f}", limits.token_agreement],
        ["near-ties flipped", report.near_ties, ""],
        ["identical answers", f"{report.same_answers} of {report.answers}", ""],
        ["mean box IoU", f"{report.box_iou:.3f}", limits.box_iou],
    ]
    verdict = "PASSED"
    if report.faults:
        cure = (
            "If only some graphs of a kind fail, suspect the compiler: change those buckets or the -O level, or try "
            "the other SDK.\nIf all fail, find the faulty layer by compiling with --layers 1, 2, 4..."
        )
        verdict = "\n".join(["FAILED:", *(f"  {fault}" for fault in report.faults)])
        if any(not check.failure and any(check.faults(limits)) for check in report.graphs.values()):
            verdict += f"\n{cure}"
    whole = table(["against the float32 eager model", "found", "limit"], rows)
    return f"{table(header, graphs)}\n\n{whole}\n\n{verdict}"


def _graph_row(graph: Graph, check: GraphCheck, limits: Limits) -> list[object]:
    if check.failure:
        return [graph.name, *["-"] * 5, "NOT COMPARED"]
    return [
        graph.name,
        "-" if graph.family == "copy" else f"{check.output_error:.1e}",
        *(f"{error:.1e}" if graph.has_logits else "-" for error in (check.summary_error, check.write_error)),
        "-" if graph.family == "vision" else check.misplaced,
        "-" if check.image_error is None else f"{check.image_error:.1e}",
        "FAIL" if any(check.faults(limits)) else "pass",
    ]
