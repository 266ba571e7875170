"""`la-neuron doctor`."""

import argparse
from collections.abc import Iterator
from typing import Any

from la_neuron.cli.options import add_build_flags, add_compiler_flags, given_build, given_compiler_options
from la_neuron.cli.tables import table
from la_neuron.cli.tools.doctor import Finding, examine, examine_compiling, self_test, target_here
from la_neuron.core.errors import SettingsError, require_engine
from la_neuron.core.validation import counted, validated
from la_neuron.engine.artifact.manifest import Build
from la_neuron.engine.artifact.options import CompilerOptions, choose_build
from la_neuron.engine.artifact.store import Artifact
from la_neuron.engine.backends.neuron.device import device_count
from la_neuron.engine.checkpoint.config import RELEASE
from la_neuron.engine.compile import resolve_build
from la_neuron.engine.hardware import has_nvidia_driver

TRIAL_LAYERS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "artifact", metavar="ARTIFACT", nargs="?", help="also check that this artifact can run on this machine"
    )
    parser.add_argument("--cores", help="the NeuronCores to use, such as 2-3")
    parser.add_argument("--no-self-test", action="store_true", help="do not run the demo model on the device")
    parser.add_argument(
        "--compile",
        action="store_true",
        help=f"put each graph through the compiler, at the real widths with {TRIAL_LAYERS} layers. It needs no device "
        "and no weights, and takes the flags below",
    )
    add_build_flags(parser, default_target="this machine's chip, or else inf2")
    add_compiler_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    require_engine()
    failures = sum(map(_show, _compile_findings(arguments) if arguments.compile else _findings(arguments)))
    print(f"\n{failures} to fix." if failures else "\nNothing to fix.")
    return 1 if failures else 0


def _show(finding: Finding) -> bool:
    print(f"{finding.status:<4}  {finding.subject:<14}  {finding.detail}", flush=True)
    return finding.status == "FAIL"


def _findings(arguments: argparse.Namespace) -> Iterator[Finding]:
    if given_build(arguments) or given_compiler_options(arguments):
        raise SettingsError("the flags that describe a build are for `la-neuron doctor --compile`")
    artifact = Artifact(arguments.artifact) if arguments.artifact else None
    manifest = artifact.manifest if artifact else None
    if artifact is None and has_nvidia_driver() and not device_count():
        from la_neuron.cli.tools.doctor_gpu import examine_cards

        yield from examine_cards(with_self_test=not arguments.no_self_test)
        return
    findings = list(examine(artifact, arguments.cores))
    yield from findings
    if artifact is None and not device_count():
        yield Finding(
            "note", "GPU", "there is no NVIDIA driver either, or it shows no card. A checkpoint runs on the CPU"
        )
    if not (_any_failed(findings) or arguments.no_self_test or (manifest and manifest.chip is None)):
        yield self_test(manifest, arguments.cores, progress=True)


def _compile_findings(arguments: argparse.Namespace) -> Iterator[Finding]:
    build = _trial_build(arguments)
    options = validated(CompilerOptions, given_compiler_options(arguments), SettingsError, "options")
    findings = list(examine_compiling(build.target))
    yield from findings
    if _any_failed(findings):
        return
    from la_neuron.cli.tools.trial import Trial

    trial = Trial(build, options, arguments.cores)
    layers = build.model.text_config.num_hidden_layers
    print(f"\nFor {build.target}, in {build.dtype}, at tp {build.tensor_parallel}, with {counted(layers, 'layer')}:\n")
    rows = [
        [name, "FAIL" if each.failure else "pass", each.how, f"{each.seconds:.0f}"]
        for name, each in trial.outcomes.items()
    ]
    print(table(["graph", "verdict", "last attempt", "seconds"], rows), end="\n\n", flush=True)
    yield from trial.examine_graphs()
    if trial.why_not_timed:
        yield Finding("note", "device", f"the graphs were not timed: {trial.why_not_timed}")
    else:
        times = [[name, f"{1000 * seconds:.2f}"] for name, seconds in trial.time_graphs().items()]
        print(table(["graph", "ms a pass"], times), end="\n\n", flush=True)
        yield trial.examine_cache()
    yield from trial.finish()


def _trial_build(arguments: argparse.Namespace) -> Build:
    """Of the artifact's model and options, or else of the real model."""
    manifest = Artifact(arguments.artifact).manifest if arguments.artifact else None
    choices: dict[str, Any] = {"target": target_here(manifest), "layers": TRIAL_LAYERS} | given_build(arguments)
    build = resolve_build(arguments.artifact, **choices) if manifest else choose_build(RELEASE, **choices)
    if build.chip is None:
        raise SettingsError(f"--compile tries Neuron's compiler, which the {build.target} target does not use")
    return build


def _any_failed(findings: list[Finding]) -> bool:
    return any(finding.status == "FAIL" for finding in findings)
