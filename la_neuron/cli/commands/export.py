"""`la-neuron export`."""

import argparse

from la_neuron.cli.options import add_flags, given, labels_or_file
from la_neuron.cli.tables import print_account, printable
from la_neuron.core.validation import counted
from la_neuron.datasets.export.export_results import export_results
from la_neuron.datasets.formats.selection import ExportOptions
from la_neuron.datasets.formats.writers import WRITERS
from la_neuron.datasets.saved.account import Account


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results",
        metavar="RESULTS",
        nargs="+",
        help="the files or folders that `la-neuron detect --out` wrote, local or s3://",
    )
    parser.add_argument(
        "--format",
        choices=list(WRITERS),
        help="the format to write; needless if --out ends in .json, .zip, .csv, .parquet, .txt or .mp4",
    )
    parser.add_argument(
        "--out", required=True, help="the file to write, or the folder for a format that holds images; local or s3://"
    )
    add_flags(parser, ExportOptions)


def run(arguments: argparse.Namespace) -> None:
    def finish(account: Account) -> None:
        print(f"Wrote {arguments.out}: {counted(account.images, 'image')}.")
        print_account(account)

    options = given(arguments, *ExportOptions.model_fields)
    options |= {"classes": labels_or_file(options["classes"], "--classes")} if "classes" in options else {}
    export_results(
        arguments.results,
        arguments.out,
        arguments.format,
        on_count=lambda text: print(printable(text)),
        on_account=finish,
        **options,
    )
