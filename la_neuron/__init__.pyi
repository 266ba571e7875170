# The package's names. __init__.py reads this file, and imports each at its first use.
from . import client as client, compat as compat, demo as demo
from .core.errors import (
    ArtifactError as ArtifactError,
    CheckpointError as CheckpointError,
    CompileError as CompileError,
    DeviceError as DeviceError,
    ImageError as ImageError,
    InputError as InputError,
    LaNeuronError as LaNeuronError,
    LaNeuronWarning as LaNeuronWarning,
    MissingPackageError as MissingPackageError,
    NoticeWarning as NoticeWarning,
    NumericalError as NumericalError,
    PassError as PassError,
    ProfileError as ProfileError,
    PromptError as PromptError,
    RequestCancelledError as RequestCancelledError,
    SettingsError as SettingsError,
    StorageError as StorageError,
    StreamError as StreamError,
)
from .core.images.pages import pages as pages
from .core.images.picture import EncodedImage as EncodedImage
from .core.keywords import SettingsKeywords as SettingsKeywords
from .core.results.boxes import TokenDetail as TokenDetail
from .core.results.element import Element as Element
from .core.results.parsing import parse_answer as parse_answer
from .core.results.result import Detection as Detection, Result as Result
from .core.stats import Stats as Stats
from .datasets.export.export_results import export_results as export_results
from .datasets.runs.ray_pool import RayPool as RayPool
from .datasets.runs.run import Summary as Summary, detect_dataset as detect_dataset
from .datasets.saved.account import Account as Account
from .datasets.saved.images import read_results as read_results
from .datasets.saved.result_file import Line as Line, Origin as Origin
from .datasets.scoring.class_counts import ClassCounts as ClassCounts, RunCounts as RunCounts
from .datasets.scoring.class_scores import ClassScores as ClassScores, RunScores as RunScores
from .datasets.scoring.official_benchmark import Evaluation as Evaluation
from .datasets.scoring.official_metrics import Scores as Scores, score_predictions as score_predictions
from .datasets.scoring.score_results import count_results as count_results, score_results as score_results
from .engine.calls.call import Call as Call
from .engine.compile import compile_model as compile_model
from .engine.detector import NeuronDetector as NeuronDetector
from .version import __version__ as __version__
