import argparse

from la_neuron.cli.options import add_model_flags, add_settings_flags, given_settings, open_detector
from la_neuron.cli.tables import result_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("images", metavar="IMAGE", nargs="+")
    parser.add_argument("--labels", required=True, help="what to find, separated by commas")
    add_settings_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    with open_detector(arguments) as detector:
        for result in detector.detect_batch(arguments.images, arguments.labels, **given_settings(arguments)):
            print(result_table(result))
