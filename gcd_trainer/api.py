"""`gcd-train` and `gcd-predict` as functions."""

__lazy_modules__ = [
    "gcd_trainer.corrections",
    "gcd_trainer.embedding_rows",
    "gcd_trainer.inheritance",
    "gcd_trainer.preparation",
    "gcd_trainer.pipeline",
    "gcd_trainer.prediction",
    "gcd_trainer.run.directory",
    "gcd_trainer.run.documents",
    "gcd_trainer.run.outputs",
]

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from conceptfilter import ImageList, InputError, defaults, list_images
from conceptfilter.runtime import SINGLE_PROCESS, join_process_group, log
from gcd_trainer.corrections import inherit_annotations, read_reviewed_model
from gcd_trainer.embedding_rows import EmbeddingsSource, load_embeddings, match_embeddings
from gcd_trainer.inheritance import inherit_embedding_options, inherit_options
from gcd_trainer.inputs import (
    Concepts,
    FilePath,
    check_data_type,
    check_images,
    log_classes,
    read_selection_origin,
    resolve_images,
)
from gcd_trainer.labels import parse_class_count, parse_seed
from gcd_trainer.pipeline import discover_from_embeddings, discover_from_images
from gcd_trainer.prediction import Predictor
from gcd_trainer.preparation import prepare_job
from gcd_trainer.presets import PresetName
from gcd_trainer.recipes import RECIPES, Recipe, apply_assignments, resolve_recipe
from gcd_trainer.run.directory import RunDirectory
from gcd_trainer.run.documents import Settings
from gcd_trainer.run.outputs import Run, encode_run
from gcd_trainer.run.summary import RunSummary, SummaryCache


def train(
    data: FilePath | ImageList | None = None,
    *,
    embeddings: EmbeddingsSource | None = None,
    selection: FilePath | None = None,
    concepts: Concepts = (),
    classes: int | Literal["auto", "known"] | None = None,
    teacher: str | None = None,
    student: str | None = None,
    encoders: Sequence[str] | None = None,
    preset: PresetName | None = None,
    recipe: str | Recipe | None = None,
    assignments: Sequence[str] = (),
    epochs: int | None = None,
    seed: int = 0,
    out: FilePath = "run",
    overwrite: bool = False,
    save_features: bool = False,
    prompt: str | None = None,
    resize: defaults.Resize | None = None,
    device: str | None = None,
    encoding: str | None = None,
    image_root: FilePath | None = None,
) -> RunSummary:
    """Cluster the images into known and new classes, and write a run to `out`. Repeating a call resumes its run.

    The parameters are the options of `gcd-train`, with `selection` for `--dict` and `assignments` for `--set`. The
    sidecar of `selection` supplies `data`, `teacher`, `prompt` and `resize` unless they are given. Without
    `selection`, concepts are first selected from `concepts`: dictionaries, or a list of words. With `embeddings`, a
    file or an array, no model is loaded.

    `classes` is "auto" and `recipe` "default", unless the run continues an earlier one: `data` is its
    `corrections.csv`, or `out` holds it and `data` has further images. It then keeps that run's options and answers.

    Under torchrun every rank makes this call. They share the work, rank 0 writes, and all get the result.
    """
    shard = join_process_group(device)
    options: dict[str, Any] = {"selection": selection, "concepts": concepts, "teacher": teacher, "student": student}
    options |= {"recipe": recipe, "epochs": epochs, "save_features": save_features, "prompt": prompt, "resize": resize}
    options |= {"encoders": encoders, "preset": preset}
    if embeddings is not None:
        _reject_model_options(options | {"set": assignments})
        arguments = data, embeddings, classes, parse_seed(seed, "seed"), Path(out), overwrite, encoding, image_root
        return shard.broadcast_from_rank_zero(lambda: _train_on_embeddings(*arguments))
    images = resolve_images(data, read_selection_origin(selection, encoding), encoding, image_root)
    options |= {"classes": classes, "concepts": concepts if isinstance(concepts, str | os.PathLike) else list(concepts)}
    cache = SummaryCache(
        Path(out), images, options | {"seed": seed, "encoding": encoding, "device": device, "set": tuple(assignments)}
    )
    if not overwrite and (summary := shard.broadcast_from_rank_zero(cache.read)):
        log.info(f"{out} is up to date.")
        return summary
    check_images(images, parse_class_count(classes, "classes", images.labels), shard)  # before the slow imports
    options = shard.broadcast_from_rank_zero(lambda: inherit_options(options, images, Path(out)))
    if assignments:
        options["recipe"] = apply_assignments(resolve_recipe(options["recipe"] or "default", None, None), assignments)
        if not options["recipe"].regroupings:  # the student predicts, so inherited encoders would be unused
            options["encoders"] = encoders
    job = prepare_job(images, shard, seed=seed, device=device, encoding=encoding, **options)
    with RunDirectory(Path(out), overwrite, job.input_paths) as directory:
        shard.broadcast_from_rank_zero(lambda: directory.check(job.settings, job.selects_concepts))
        run = discover_from_images(job, directory)
        summary = shard.broadcast_from_rank_zero(lambda: _write_run(run, directory))
    return shard.broadcast_from_rank_zero(lambda: cache.write(inherit_annotations(images, Path(out)) or summary))


def predict(
    run: FilePath,
    data: FilePath | ImageList | None = None,
    *,
    embeddings: EmbeddingsSource | None = None,
    student: str | None = None,
    device: str | None = None,
    encoding: str | None = None,
    image_root: FilePath | None = None,
) -> list[dict[str, Any]]:
    """Return the rows of a `predictions.csv` for `data`: a directory, a manifest or one image.

    A run from embeddings takes `embeddings`, and `data` is optional. Without `data` and without a sidecar, each
    `path` is a row index. `student` names the run's pretrained student model if it has moved.
    """
    check_data_type(data)
    predictor = Predictor(read_reviewed_model(Path(run)), student, device)
    if isinstance(data, str | os.PathLike):
        data = list_images(
            data,
            encoding or defaults.ENCODING,
            image_root=image_root,
            single=True,
            require_files=embeddings is None,
            require_labels=False,
        )
    paths: Any
    if embeddings is not None:
        predictor.check_embeddings(loaded := load_embeddings(embeddings, encoding))
        features = loaded.vectors
        paths = loaded.about.rows.paths if loaded.about.rows else range(len(loaded.vectors))
        if data is not None:
            matched = match_embeddings(loaded, data)
            features, paths = matched.vectors, matched.images.paths
    elif data is not None:
        embedded = predictor.embed_images(data.paths)
        features, paths = embedded.embeddings, data.take(embedded.rows).paths
    else:
        raise InputError("give DATA, the images to classify, or --embeddings")
    return predictor.build_rows(paths, features)


def _train_on_embeddings(
    data: FilePath | ImageList | None,
    source: EmbeddingsSource,
    classes: object,
    seed: int,
    out: Path,
    overwrite: bool,
    encoding: str | None,
    image_root: FilePath | None,
) -> RunSummary:
    embeddings = load_embeddings(source, encoding)
    origin = embeddings.about.origin
    matched = match_embeddings(embeddings, resolve_images(data, origin, encoding, image_root, require_files=False))
    options = inherit_embedding_options(classes, matched.images, out)
    class_count = parse_class_count(options["classes"], "classes", matched.images.labels)
    settings = Settings(class_count, seed, is_continued=options["is_continued"])
    check_images(matched.images, settings.classes, SINGLE_PROCESS)
    log_classes(matched.images)
    inputs = [Path(name) for name in (matched.images.source, source) if isinstance(name, str | os.PathLike)]
    with RunDirectory(out, overwrite, inputs) as directory:
        directory.check(settings, writes_selection=False)
        run = discover_from_embeddings(matched, settings, origin.model)
        directory.initialise_or_resume(run.config, writes_selection=False)
        summary = _write_run(run, directory)
    return inherit_annotations(matched.images, out) or summary


def _reject_model_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        is_default = not value or (name == "recipe" and value in ("default", RECIPES["default"]))
        if not is_default:
            option = "--" + {"selection": "dict", "encoders": "encoder"}.get(name, name.replace("_", "-"))
            raise InputError(f"{option} does not apply to --embeddings, which loads no model and trains no student")


def _write_run(run: Run, directory: RunDirectory) -> RunSummary:
    summary = run.summarise()
    directory.write_files(encode_run(run, summary))
    return summary
