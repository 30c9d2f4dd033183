"""The pretrained models of a run, unless the user names others."""

from typing import Literal, NamedTuple

from conceptfilter import defaults

PresetName = Literal["fast", "default", "best", "paper"]

FAST_CLIP = "ViT-B-32:openai@160px"
_SIGLIP = "ViT-B-16-SigLIP2:webli"
_DINOV2 = "timm:vit_base_patch14_reg4_dinov2.lvd142m"


class Preset(NamedTuple):
    teacher: str
    student: str
    encoders: tuple[str, ...] = ()  # further image encoders, for the clustering only
    training_fraction: float = 1  # of the recipe's steps


PRESETS: dict[PresetName, Preset] = {
    "fast": Preset(FAST_CLIP, FAST_CLIP, training_fraction=0.2),
    "default": Preset(_SIGLIP, _SIGLIP, (_DINOV2,)),
    "best": Preset(_SIGLIP, _SIGLIP, (_DINOV2, defaults.TEACHER)),
    "paper": Preset(defaults.TEACHER, "ViT-B-16:openai"),
}
