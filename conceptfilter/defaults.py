"""Defaults shared by the library and the commands, which must load them without numpy or torch."""

from typing import Literal

Method = Literal["spectral", "diverse"]
Resize = Literal["crop", "pad", "squash"]
Scale = Literal["auto", "cosines", "logits", "probabilities"]
Solver = Literal["auto", "full", "randomized"]

BETA_E = 0.95
BETA_C = 0.99
TEMPERATURE = 0.01
TEACHER = "ViT-L-14:openai"
DICTIONARY = "imagenet21k"
PROMPT = "a photo of a {}."
ENCODING = "utf-8"
