"""From the arguments of `train` to a validated job. Everything that can be refused is refused before the slow work."""

# Lazy, so that invalid arguments are refused before torch is imported.
__lazy_modules__ = [
    "conceptfilter.clip",
    "conceptfilter.encoders",
    "gcd_trainer.evaluation.features",
    "gcd_trainer.job",
    "gcd_trainer.shortlist",
    "gcd_trainer.student.encoders",
]

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from conceptfilter import ImageList, InputError, defaults
from conceptfilter.clip import Clip
from conceptfilter.encoders import ImageEmbedder, PretrainedEncoder, create_image_encoder
from conceptfilter.images import is_mostly_wide
from conceptfilter.runtime import Shard, log
from gcd_trainer.evaluation.features import embed_true_names
from gcd_trainer.inputs import Concepts, FilePath, check_images, log_classes, resolve_concepts
from gcd_trainer.job import Job
from gcd_trainer.labels import parse_class_count, parse_seed
from gcd_trainer.presets import FAST_CLIP, PRESETS, PresetName
from gcd_trainer.recipes import Recipe, resolve_recipe
from gcd_trainer.run.documents import EncoderSettings, Settings
from gcd_trainer.settings import ModelSettings
from gcd_trainer.shortlist import get_shortlist_size
from gcd_trainer.student.encoders import TrainableTowers


def prepare_job(
    images: ImageList,
    shard: Shard,
    *,
    selection: FilePath | None,
    concepts: Concepts,
    classes: object,
    teacher: str | None,
    student: str | None,
    encoders: str | Sequence[str | EncoderSettings] | None,
    preset: PresetName | None,
    recipe: str | Recipe | None,
    epochs: int | None,
    seed: int,
    prompt: str | None,
    resize: defaults.Resize | None,
    device: str | None,
    encoding: str | None = None,
    save_features: bool = False,
    is_continued: bool = False,
) -> Job:
    """The parameters are those of `train`, and `is_continued` from `inherit_options`."""
    class_count = parse_class_count(classes, "classes", images.labels)
    check_images(images, class_count, shard)
    log_classes(images)
    words, origin, concept_paths = resolve_concepts(selection, concepts, encoding or defaults.ENCODING)
    recipe = resolve_recipe(recipe or "default", epochs, prompt or origin.prompt)
    if selection and (recipe.select_on, recipe.beta_e, recipe.beta_c) != ("all", defaults.BETA_E, defaults.BETA_C):
        raise InputError("select_on, beta_e and beta_c do not apply to --dict, which is selected already")

    recipe = replace(recipe, preset=preset or recipe.preset)
    models = PRESETS[recipe.preset]
    if preset and epochs is None:
        recipe = recipe.shorten_training(models.training_fraction)
    if encoders is None:  # whoever names a model, perhaps a local one, expects no other to be downloaded
        encoders = models.encoders if recipe.regroupings and (preset or not (teacher or student)) else ()
    if encoders and not recipe.regroupings:
        raise InputError(
            "--encoder needs a recipe that ends with a clustering; with regroupings=0 the student predicts"
        )
    pads = recipe.pad_wide_photos and not resize and is_mostly_wide(images.paths)
    teacher_clip = Clip(teacher or origin.model or models.teacher, resize or origin.resize, device, shard)
    _pad_instead_of_cropping(teacher_clip.encoder, pads and not origin.resize)
    student_clip = Clip(student or models.student, teacher_clip.encoder.preprocessor.resize, device, shard)
    further_encoders = [
        _pad_instead_of_cropping(create_image_encoder(name, resize, device), pads)
        if isinstance(name, str)
        else create_image_encoder(name.name, name.resize, device)
        for name in ([encoders] if isinstance(encoders, str) else encoders)
    ]
    towers = TrainableTowers(student_clip.encoder, recipe.get_settings(ModelSettings))
    settings = Settings(
        classes=class_count,
        seed=parse_seed(seed, "seed"),
        teacher=teacher_clip.encoder.weights.name,
        student=student_clip.encoder.weights.name,
        teacher_weights=teacher_clip.encoder.weights.digests,
        student_weights=student_clip.encoder.weights.digests,
        resize=student_clip.encoder.preprocessor.resize,
        recipe=recipe,
        encoders=[
            EncoderSettings(encoder.weights.name, encoder.weights.digests, encoder.preprocessor.resize)
            for encoder in further_encoders
        ],
        trains_pooling_head=towers.trains_pooling_head,
        is_continued=is_continued,
        selection=os.path.abspath(selection) if selection else None,
        dictionaries=[]
        if selection
        else [str(path.absolute() if path.exists() else path) for path in concept_paths]
        or list(words if concepts else [defaults.DICTIONARY]),
    )
    selects_concepts = not selection and recipe.select_on != "none"
    is_text_slow = not teacher_clip.encoder.has_causal_text_tower and len(words) > 2 * get_shortlist_size(len(images))
    needs_shortlist = selects_concepts and recipe.shortlist_concepts and is_text_slow
    if student_clip.encoder.image_cache_key == teacher_clip.encoder.image_cache_key:
        student_clip = teacher_clip
    teacher_clip.texts.get_token_ids(words, recipe.prompt)  # fails on a concept that is too long
    for clip in (student_clip, teacher_clip):  # fails on an unsupported tokenizer or text tower, unless it is cached
        clip.embed_concepts(words[:1], recipe.prompt)
    if student_clip is not teacher_clip:
        student_clip.encoder.unload()  # until the teacher has finished
    if save_features:
        embed_true_names(teacher_clip, images, recipe.concept_prompt)
    return Job(
        images=images,
        concepts=words,
        selects_concepts=selects_concepts,
        teacher=teacher_clip,
        student=student_clip,
        embedders=[ImageEmbedder(encoder, shard) for encoder in further_encoders],
        shortlist_model=Clip(FAST_CLIP, device=device, shard=shard) if needs_shortlist else None,
        towers=towers,
        recipe=recipe,
        settings=settings,
        saves_features=save_features,
        input_paths=[*concept_paths, *([Path(images.source)] if images.source else [])],
    )


def _pad_instead_of_cropping(encoder: PretrainedEncoder, pads: bool) -> PretrainedEncoder:
    if pads and encoder.preprocessor.resize == "crop":
        log.info(f"Most images are wide, so they are padded for {encoder.weights.name}. --resize overrides this.")
        encoder.preprocessor = replace(encoder.preprocessor, resize="pad")
    return encoder
