"""`la-neuron serve`."""

import argparse
import os
from pathlib import Path

from la_neuron.cli.options import add_flags, add_model_flags, model_options
from la_neuron.core.errors import InputError, require, require_engine
from la_neuron.core.settings import SAGEMAKER_MODEL, VARIABLE_PREFIX, ServerOptions, read_options

MODEL_VARIABLE = f"{VARIABLE_PREFIX}MODEL"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    model = next(action for action in parser._actions if action.dest == "model")
    model.nargs, model.required = "?", False  # SageMaker passes the one argument `serve`
    model.help = f"{model.help} (default: ${MODEL_VARIABLE}, or {SAGEMAKER_MODEL})"
    group = parser.add_argument_group("the server", f"Each is also a variable, such as {VARIABLE_PREFIX}API_KEY.")
    add_flags(group, ServerOptions)


def run(arguments: argparse.Namespace) -> None:
    require_engine()
    for package in ("fastapi", "uvicorn", "prometheus_client", "python_multipart"):
        require(package, "serve", "Serving")

    from la_neuron.serving.app import serve
    from la_neuron.serving.replicas import place_replicas

    named = arguments.model or os.environ.get(MODEL_VARIABLE)
    if not named and not Path(SAGEMAKER_MODEL).is_dir():
        raise InputError(f"no model was named, and there is no {SAGEMAKER_MODEL}. Run la-neuron serve MODEL")
    options = read_options(vars(arguments), os.environ, in_container=not named)
    serve(
        place_replicas(named or SAGEMAKER_MODEL, options.replicas, model_options(arguments), arguments.trace), options
    )
