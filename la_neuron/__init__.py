"""NVIDIA's LocateAnything-3B on AWS Inferentia2 and Trainium: name things in words, get their boxes."""

from la_neuron.compile import compile_model
from la_neuron.datasets.ray_pool import RayPool
from la_neuron.datasets.result_file import Line, Origin
from la_neuron.datasets.run import Summary, detect_dataset
from la_neuron.datasets.saved import read_results
from la_neuron.detector import NeuronDetector
from la_neuron.errors import (
    ArtifactError,
    CheckpointError,
    CompileError,
    DeviceError,
    ImageError,
    InputError,
    LaNeuronError,
    LaNeuronWarning,
    MissingPackageError,
    NoticeWarning,
    NumericalError,
    PassError,
    ProfileError,
    PromptError,
    RequestCancelledError,
    SettingsError,
    StorageError,
)
from la_neuron.evaluation.counting import ClassCounts, RunCounts
from la_neuron.evaluation.metrics import Scores, score_predictions
from la_neuron.evaluation.run import Evaluation
from la_neuron.evaluation.saved import count_results, score_results
from la_neuron.evaluation.scoring import ClassScores, RunScores
from la_neuron.export.run import export_results
from la_neuron.inputs.pages import pages
from la_neuron.inputs.picture import EncodedImage
from la_neuron.keywords import SettingsKeywords
from la_neuron.results.boxes import TokenDetail
from la_neuron.results.parsing import parse_answer
from la_neuron.results.result import Detection, Result
from la_neuron.stats import Stats
from la_neuron.tasks.call import Call
from la_neuron.version import __version__

__all__ = [
    "ArtifactError",
    "Call",
    "CheckpointError",
    "ClassCounts",
    "ClassScores",
    "CompileError",
    "Detection",
    "DeviceError",
    "EncodedImage",
    "Evaluation",
    "ImageError",
    "InputError",
    "LaNeuronError",
    "LaNeuronWarning",
    "Line",
    "MissingPackageError",
    "NeuronDetector",
    "NoticeWarning",
    "NumericalError",
    "Origin",
    "PassError",
    "ProfileError",
    "PromptError",
    "RayPool",
    "RequestCancelledError",
    "Result",
    "RunCounts",
    "RunScores",
    "Scores",
    "SettingsError",
    "SettingsKeywords",
    "Stats",
    "StorageError",
    "Summary",
    "TokenDetail",
    "__version__",
    "compile_model",
    "count_results",
    "detect_dataset",
    "export_results",
    "pages",
    "parse_answer",
    "read_results",
    "score_predictions",
    "score_results",
]
