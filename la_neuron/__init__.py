"""NVIDIA's LocateAnything-3B on AWS Inferentia2 and Trainium: name things in words, get their boxes."""

from la_neuron.core.errors import (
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
from la_neuron.core.images.pages import pages
from la_neuron.core.images.picture import EncodedImage
from la_neuron.core.keywords import SettingsKeywords
from la_neuron.core.results.boxes import TokenDetail
from la_neuron.core.results.parsing import parse_answer
from la_neuron.core.results.result import Detection, Result
from la_neuron.core.stats import Stats
from la_neuron.datasets.export.run import export_results
from la_neuron.datasets.runs.ray_pool import RayPool
from la_neuron.datasets.runs.run import Summary, detect_dataset
from la_neuron.datasets.saved.images import read_results
from la_neuron.datasets.saved.result_file import Line, Origin
from la_neuron.datasets.scoring.counting import ClassCounts, RunCounts
from la_neuron.datasets.scoring.metrics import Scores, score_predictions
from la_neuron.datasets.scoring.run import Evaluation
from la_neuron.datasets.scoring.saved import count_results, score_results
from la_neuron.datasets.scoring.scores import ClassScores, RunScores
from la_neuron.engine.calls.call import Call
from la_neuron.engine.compile import compile_model
from la_neuron.engine.detector import NeuronDetector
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
