"""The paper's analyses of a run."""

import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from scipy.stats import rankdata
from sklearn.linear_model import LogisticRegression
from sklearn.manifold import TSNE
from sklearn.metrics import silhouette_score
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize

from conceptfilter import InputError
from conceptfilter.io import encode_figure, encode_json
from gcd_trainer.cluster.neighbours import sample_rows
from gcd_trainer.run import documents
from gcd_trainer.run.directory import RunDirectory
from gcd_trainer.scoring import split_accuracy

_SAMPLE_SIZE = 8192  # retrieval, the silhouette and the map are superlinear in the number of images


def analyse(run: str | os.PathLike[str]) -> dict[str, Any]:
    """Write and return `analysis.json`, and draw `map.svg`, for a run trained with `--save-features`."""
    directory = RunDirectory(Path(run))
    directory.read_config()
    try:
        arrays = dict(np.load(directory.path / documents.FEATURES))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"cannot read {directory.path / documents.FEATURES}: repeat the gcd-train command with --save-features"
        ) from error
    scored, truth = arrays["unlabelled"], arrays["truth"]
    results: dict[str, Any] = {
        f"{model}_zero_shot": split_accuracy((arrays[f"{model}_zero_shot"] == truth)[scored], arrays["old"][scored])
        for model in ("teacher", "student")
    }

    rows = sample_rows(len(truth), _SAMPLE_SIZE)
    sample = {name: values[rows] for name, values in arrays.items()}
    correlations = compute_spearman(sample["student_logits"], sample["teacher_logits"])
    results["spearman"] = {"mean": float(correlations.mean()), "std": float(correlations.std())}
    # Cosines between raw logits would be dominated by their common offset.
    centred = sample["teacher_logits"] - sample["teacher_logits"].mean(axis=1, keepdims=True)
    for name, features in (("teacher_image_features", sample["teacher_embeddings"]), ("teacher_cross_modal", centred)):
        probe_accuracy = score_linear_probe(features, sample["truth"])
        results[name] = {"linear_probe": probe_accuracy} | score_retrieval(features, sample["truth"])

    features = normalize(sample["student_features"])[~sample["old"]]
    classes = sample["truth"][~sample["old"]]
    files = {}
    if 1 < len(set(classes)) < len(classes):
        results["new_classes"] = {"silhouette": float(silhouette_score(features, classes, metric="cosine"))}
        files[documents.MAP] = _render_map(features, classes, results["new_classes"]["silhouette"])
    with directory:
        directory.write_files(files | {documents.ANALYSIS: encode_json(results)})
    return results


def compute_spearman(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Table 11: the rank correlation of each row of `first` with that of `second`."""
    first, second = (normalize(rankdata(rows, axis=1) - (rows.shape[1] + 1) / 2) for rows in (first, second))
    return np.sum(first * second, axis=1)


def score_linear_probe(features: np.ndarray, classes: np.ndarray) -> float:
    """Table 18, left: accuracy in per cent, by five-fold cross-validation."""
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    folds = KFold(min(5, len(classes)), shuffle=True, random_state=0)
    return 100 * float(cross_val_score(probe, features, classes, cv=folds).mean())


def score_retrieval(features: np.ndarray, classes: np.ndarray) -> dict[str, float]:
    """Table 18, right: each image queries all the others by cosine. Per cent, over images that have a match."""
    features = normalize(features).astype(np.float32)
    precisions, top_hits = [], []
    for queries in np.array_split(np.arange(len(features)), 1 + len(features) // 512):
        neighbours = np.argsort(-features[queries] @ features.T, axis=1)
        others = neighbours[neighbours != queries[:, None]].reshape(len(queries), -1)
        hits = classes[others] == classes[queries, None]
        hits = hits[hits.any(axis=1)]
        precisions.append((hits * hits.cumsum(axis=1) / np.arange(1, len(features))).sum(axis=1) / hits.sum(axis=1))
        top_hits.append(hits[:, 0])
    return {
        "mean_average_precision": 100 * float(np.concatenate(precisions).mean()),
        "recall_at_1": 100 * float(np.concatenate(top_hits).mean()),
    }


def _render_map(features: np.ndarray, classes: np.ndarray, silhouette: float) -> bytes:
    """Figure 8."""
    points = TSNE(perplexity=min(30, (len(features) - 1) / 3), random_state=0).fit_transform(features)
    figure = Figure(figsize=(7, 7), layout="constrained")
    ax = figure.add_subplot(title=f"New classes by t-SNE, coloured by truth; silhouette {silhouette:.2f}")
    colours = np.array([colormaps[name](range(20)) for name in ("tab20", "tab20b")]).reshape(-1, 4)
    ax.scatter(points[:, 0], points[:, 1], s=12, c=colours[np.unique(classes, return_inverse=True)[1] % len(colours)])
    ax.set_axis_off()
    return encode_figure(figure, ".svg")
