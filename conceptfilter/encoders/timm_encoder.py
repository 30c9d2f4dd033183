"""A timm model, such as DINOv2, as an `ImageEncoder`."""

import json
from contextlib import suppress
from typing import Any

import timm

from conceptfilter.defaults import Resize
from conceptfilter.encoders.hub import download_file
from conceptfilter.encoders.pretrained import PretrainedEncoder
from conceptfilter.encoders.weights import Weights, find_resized_weights, get_first_line
from conceptfilter.errors import InputError
from conceptfilter.images.preprocessing import create_square_preprocessor
from conceptfilter.io.model_names import TIMM_PREFIX, get_local_directory
from conceptfilter.runtime.devices import choose_device

_CONFIG, _WEIGHTS = "config.json", "model.safetensors"
_DINOV2_SIZE = 224  # its own 518 pixels cost seven times as much, and it was mostly trained at 224


class TimmEncoder(PretrainedEncoder):
    """`name` is `timm:NAME`, `timm:hf-hub:REPO` or `timm:local-dir:DIR`. The output is the input of the classifier."""

    def __init__(self, name: str, resize: Resize | None = None, device: str | None = None) -> None:
        weights = find_resized_weights(name, _find_weights)
        settings = weights.config["pretrained_cfg"]
        resize = resize or ("squash" if settings.get("crop_mode") == "squash" else "crop")
        preprocessor = create_square_preprocessor(weights.image_size or weights.config["size"], resize, settings)
        super().__init__(weights, preprocessor, choose_device(device))


class _TimmWeights(Weights):
    def create_network(self) -> Any:
        overrides = self.config["overrides"] | ({"img_size": self.image_size} if self.image_size else {})
        return timm.create_model(self.architecture, pretrained=True, **overrides)


def _find_weights(name: str) -> Weights:
    try:
        if local_directory := get_local_directory(name):
            directory, name = local_directory, f"{TIMM_PREFIX}local-dir:{local_directory}"
        else:
            repository = _find_repository(name.removeprefix(TIMM_PREFIX))
            directory = download_file(repository, [_CONFIG]).parent
            download_file(repository, [_WEIGHTS], revision=directory.name)
        config = json.loads((directory / _CONFIG).read_bytes())
        overrides = {"num_classes": 0} | ({"img_size": _DINOV2_SIZE} if "dinov2" in config["architecture"] else {})
        size = overrides.get("img_size") or config["pretrained_cfg"]["input_size"][1:]
    except OSError as error:
        raise InputError(f"cannot find or download the model {name}: {get_first_line(error)}") from error
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{directory / _CONFIG} is not a timm configuration: {error}") from error
    config |= {"overrides": overrides, "size": size}
    return _TimmWeights(name, f"local-dir:{directory}", None, [directory / _WEIGHTS], config)


def _find_repository(location: str) -> str:
    if location.startswith("hf-hub:"):
        return location.removeprefix("hf-hub:")
    with suppress(RuntimeError):  # an unknown tag
        if (release := timm.get_pretrained_cfg(location)) and release.hf_hub_id:
            return release.hf_hub_id
    raise InputError(f"timm has no pretrained model {location!r}; timm.list_pretrained() lists them")
