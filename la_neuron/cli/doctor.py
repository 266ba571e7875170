import argparse

from la_neuron.compiler.artifact import Artifact
from la_neuron.diagnosis.doctor import Finding, examine, self_test


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="ARTIFACT", nargs="?", help="also check that this one can run here")
    parser.add_argument("--cores", help="the NeuronCores to use, such as 2-3")
    parser.add_argument("--no-self-test", action="store_true", help="do not compile and run the demo model")


def run(arguments: argparse.Namespace) -> int:
    artifact = Artifact(arguments.artifact) if arguments.artifact else None
    manifest = artifact.manifest if artifact else None
    failures = sum(_show(finding) for finding in examine(artifact, arguments.cores))
    if not (failures or arguments.no_self_test or (manifest and manifest.target == "cpu")):
        failures += _show(self_test(manifest, arguments.cores, progress=True))
    print(f"\n{failures} to fix." if failures else "\nNothing to fix.")
    return 1 if failures else 0


def _show(finding: Finding) -> bool:
    print(f"{finding.status:<4}  {finding.subject:<14}  {finding.detail}", flush=True)
    return finding.status == "FAIL"
