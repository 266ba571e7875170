import argparse

from la_neuron.cli.options import SETTING_FLAGS
from la_neuron.cli.tables import counted
from la_neuron.export.run import WRITERS, export_results
from la_neuron.export.selection import ExportOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", metavar="RESULTS", help="what `la-neuron detect --out` wrote, local or s3://")
    parser.add_argument("--format", choices=list(WRITERS), help="default: follows a .json, .csv or .mp4 name")
    parser.add_argument("--out", required=True, help="a file; for yolo, images, or coco with its images, a folder")
    parser.add_argument("--images", metavar="DIR", help="where the data set lies, if it has moved")
    for name in ("min_confidence", "dedupe_iou", "drop_whole_image"):
        parser.add_argument(f"--{name.replace('_', '-')}", **SETTING_FLAGS[name])
    parser.add_argument("--val-share", type=float, help="for yolo: the share kept for validation (default 0.2)")
    parser.add_argument("--fps", type=float, help="for video: still images shown a second (default 1)")


def run(arguments: argparse.Namespace) -> None:
    options = {name: value for name in ExportOptions.model_fields if (value := getattr(arguments, name)) is not None}
    count = export_results(arguments.results, arguments.out, arguments.format, **options)
    print(f"Wrote {arguments.out}: {counted(count, 'image')}.")
