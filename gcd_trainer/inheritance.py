"""The options that a run passes on to a later one: on its corrections, or on more photos in the same directory."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from conceptfilter import ImageList, InputError
from conceptfilter.io import read_sidecar
from conceptfilter.runtime import log
from gcd_trainer.recipes import resolve_recipe
from gcd_trainer.run import documents
from gcd_trainer.run.corrections_table import is_corrections_file
from gcd_trainer.run.directory import RunDirectory
from gcd_trainer.run.documents import Config


def find_corrected_run(images: ImageList) -> Path | None:
    """Return the run in whose directory a corrections file listed `images`, if there is one."""
    directory = Path(images.source or "").parent
    return directory if is_corrections_file(images) and (directory / documents.CONFIG).exists() else None


def inherit_options(options: dict[str, Any], images: ImageList, out: Path) -> dict[str, Any]:
    """Fill in the options of `prepare_job` that were not given. A preset resets the models and the recipe."""
    source, config, is_continued = _find_previous_run(images, out)
    if not (config and (recipe := config.settings.recipe) and (is_continued or config.has_old_defaults)):
        return options
    inherited = _list_settings(config, images, bool(options["preset"])) if is_continued else {}
    is_same_preset = resolve_recipe(options["recipe"] or "default", None, None).preset == recipe.preset
    if not options["preset"] and (is_same_preset or (is_continued and not options["recipe"])):
        inherited |= _list_models(config, options)
    if options["selection"] or options["concepts"]:
        inherited |= {"selection": None, "concepts": ()}
    return _merge_options(options, inherited, source) | {"is_continued": is_continued}


def inherit_embedding_options(classes: object, images: ImageList, out: Path) -> dict[str, Any]:
    """Return `classes` and `is_continued` for a run from embeddings, which has no other options."""
    source, config, is_continued = _find_previous_run(images, out)
    inherited = {"classes": _get_class_count(config, images)} if config and is_continued else {}
    return _merge_options({"classes": classes}, inherited, source) | {"is_continued": is_continued}


def _find_previous_run(images: ImageList, out: Path) -> tuple[Path, Config | None, bool]:
    """Return the directory and the configuration of the previous run, and whether the new one continues it."""
    corrected_run = find_corrected_run(images)
    source = corrected_run or out
    with suppress(InputError):
        config = RunDirectory(source).read_config()
        return source, config, corrected_run is not None or _is_extension(out, config, images)
    return source, None, False


def _is_extension(run: Path, config: Config, images: ImageList) -> bool:
    """Tell whether `images` are mostly those of `run` but not exactly, or the command repeats such an extension."""
    rows = read_sidecar(run / documents.EMBEDDINGS, "image embeddings").rows
    if rows is None:  # the run is unfinished
        return config.settings.is_continued
    previous, current = {*rows.paths, *rows.skipped}, set(map(str, images.paths))
    return (previous != current or config.settings.is_continued) and 2 * len(previous & current) > len(previous)


def _merge_options(options: dict[str, Any], inherited: dict[str, Any], source: Path) -> dict[str, Any]:
    if inherited := {name: value for name, value in inherited.items() if value and not options[name]}:
        log.info(f"Keeping these options of {source}, unless you give others: {', '.join(inherited)}.")
    return options | inherited


def _get_class_count(config: Config, images: ImageList) -> int | None:
    return config.settings.classes if (config.settings.classes or 0) >= len(images.known_classes) else None


def _list_models(config: Config, options: dict[str, Any]) -> dict[str, Any]:
    settings = config.settings
    teacher = None if options["selection"] else settings.teacher  # a selection names its own
    encoders = settings.encoders if options["encoders"] is None else None
    resize = settings.resize if not (options["teacher"] or options["student"] or options["encoders"]) else None
    return {"teacher": teacher, "student": settings.student, "encoders": encoders, "resize": resize}


def _list_settings(config: Config, images: ImageList, has_preset: bool) -> dict[str, Any]:
    """With a preset, a selection is passed on as its concepts, since its sidecar would name the teacher."""
    settings = config.settings
    selection = settings.selection if not has_preset and os.path.exists(settings.selection or "") else None
    has_dictionaries = settings.dictionaries and all(map(os.path.exists, filter(os.path.isabs, settings.dictionaries)))
    return {
        "recipe": None if has_preset else settings.recipe,
        "classes": _get_class_count(config, images),
        "selection": selection,
        "concepts": () if selection else settings.dictionaries if has_dictionaries else config.concepts,
    }
