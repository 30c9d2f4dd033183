"""The file names of a run, and the contents of its JSON documents. Field names are stored keys."""

from dataclasses import dataclass, field
from typing import Literal

from conceptfilter import defaults
from gcd_trainer.recipes import Recipe
from gcd_trainer.settings import CLUSTERER_FILE_NAME, BankPlan

FORMAT_VERSION = 3

ANALYSIS = "analysis.json"
ANNOTATIONS = "annotations.sqlite"  # not among `RUN_FILES`: it outlives the run that it was made on
CHECKPOINT = "checkpoint.safetensors"
CLUSTERER = CLUSTERER_FILE_NAME
CLUSTERS = "clusters.json"  # written last, so it marks a finished run
CONFIG = "config.json"
CORRECTIONS = "corrections.csv"
CURVES = "log.svg"  # not .png, which a run inside the image directory would add to the images
DIGESTS = "digests.json"
EMBEDDINGS, EMBEDDINGS_SIDECAR = "embeddings.npy", "embeddings.npy.json"
ESTIMATOR = "estimator.json"
FEATURES = "features.npz"
IMAGES = "images.json"
LOG = "log.csv"
MAP = "map.svg"
METRICS = "metrics.json"
PREDICTIONS = "predictions.csv"
REPORT = "report.html"
SELECTION, SELECTION_SIDECAR = "selected.txt", "selected.txt.json"
SKIPPED = "skipped.csv"

SELECTION_FILES = (SELECTION, SELECTION_SIDECAR)
RUN_FILES = (
    *(CLUSTERS, ANALYSIS, CHECKPOINT, CLUSTERER, CORRECTIONS, CURVES, EMBEDDINGS, EMBEDDINGS_SIDECAR, ESTIMATOR),
    *(FEATURES, IMAGES, LOG, MAP, METRICS, PREDICTIONS, REPORT, SKIPPED, *SELECTION_FILES, CONFIG),
)

type Classifier = Literal["student", "clusterer"]  # which of the two gives the predictions


@dataclass(frozen=True)
class EncoderSettings:
    name: str = field(compare=False)
    weights: list[str]
    resize: defaults.Resize


@dataclass(frozen=True)
class Settings:
    """What the user requested. A run from embeddings has `classes` and `seed` only.

    Models are compared by their weights, which do not change when a model directory moves.
    """

    classes: int | None  # None to estimate the count
    seed: int
    teacher: str | None = field(default=None, compare=False)
    student: str | None = field(default=None, compare=False)
    teacher_weights: list[str] = field(default_factory=list)
    student_weights: list[str] = field(default_factory=list)
    resize: defaults.Resize | None = None
    recipe: Recipe | None = None
    encoders: list[EncoderSettings] = field(default_factory=list)
    trains_pooling_head: bool = False
    # Where the concepts came from. `Config.concepts` has the outcome.
    selection: str | None = field(default=None, compare=False)
    dictionaries: list[str] = field(default_factory=list, compare=False)
    is_continued: bool = field(default=False, compare=False)  # from an earlier run, whose options it inherited


@dataclass(frozen=True)
class Config:
    settings: Settings
    data: str  # a digest of the images or embeddings and their labels, in order
    known_classes: list[str]
    concepts: list[str]
    # The rest is derived, and a resumed run keeps the stored values.
    classifier: Classifier = field(compare=False)
    bank: BankPlan | None = field(compare=False)
    estimated_classes: int | None = field(compare=False)
    embedding_model: str | None = field(default=None, compare=False)  # from the sidecar of --embeddings
    has_frozen_source: bool = field(default=False, compare=False)  # the untrained embeddings are clustered too
    has_old_defaults: bool = field(default=False, compare=False)  # formats 1 and 2 had other default models


@dataclass(frozen=True)
class ImageRecords:
    """One entry for each row of `embeddings.npy`."""

    digests: list[str]
    truth: list[str | None]


@dataclass(frozen=True)
class Clusters:
    names: list[str]
    runners_up: list[list[str]]
    distinctive: list[list[str]]  # the concepts that distinguish each cluster
    assignments: list[int]  # the cluster of each readable image
    suspects: list[tuple[int, int]] = field(default_factory=list)  # a row whose label seems wrong, and a likelier class


@dataclass(frozen=True)
class EstimatorState:
    """What `SpectralGCD` needs besides the rest of the run."""

    clusters: list[int]  # one for each image given to `fit`; -1 if it was unreadable
    numbers: list[int] | None = None  # each class's label, if the labels were numbers


@dataclass(frozen=True)
class Digests:
    """The SHA-256 of each file that the run wrote, now and before. Any other content belongs to the user."""

    files: dict[str, list[str]]
