"""From a model's name to its pretrained weights and the activation that they were trained with."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import open_clip
from torch import Tensor
from torch.nn import Parameter, init
from torch.overrides import TorchFunctionMode

from conceptfilter.encoders.hub import WEIGHT_FILES, download_file
from conceptfilter.encoders.siglip_tokenizer import TOKENIZER_FILE, SiglipTokenizer
from conceptfilter.errors import InputError
from conceptfilter.io.model_names import get_local_directory, split_image_size
from conceptfilter.runtime.cache import CacheStore, compute_file_digest

_CONFIG = "open_clip_config.json"
_IMAGE_SIZES = range(32, 1025)
_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pth"}


@dataclass(frozen=True)
class Weights:
    """A model's local files. `name` locates them from any working directory."""

    name: str
    architecture: str  # these two are the arguments of `open_clip.create_model`, and name local files only
    pretrained: str | None
    files: list[Path]
    config: dict[str, Any]
    image_size: int | None = None  # in pixels, if it replaces the model's own

    @property
    def digests(self) -> list[str]:
        """Identify the weights in a run. Unlike `fingerprint`, they do not depend on the open_clip version."""
        return [*self._file_digests, *([f"image_size={self.image_size}"] if self.image_size else [])]

    @property
    def is_local(self) -> bool:
        """The user may overwrite these files at any time, unlike downloaded ones."""
        return get_local_directory(self.name) is not None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weight files and the configuration, independent of `name` and `image_size`."""
        contents = [self.config, *self._file_digests]
        return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()

    @cached_property
    def _file_digests(self) -> list[str]:
        return [_compute_cached_digest(path) for path in self.files]

    def load(self) -> Any:
        """Build the network in float32 on the CPU, frozen and in evaluation mode."""
        try:
            with _SkipRedundantWrites(adopts_tensors=not self.is_local):
                network = self.create_network()
        except Exception as error:  # each weights format has its own exception types
            raise InputError(f"cannot load the model {self.name}: {get_first_line(error)}") from error
        return network.eval().requires_grad_(False)

    def create_network(self) -> Any:
        quick_gelu = self.config["model_cfg"].get("quick_gelu", False)
        return open_clip.create_model(
            self.architecture,
            self.pretrained,
            force_quick_gelu=quick_gelu,
            force_image_size=self.image_size,
            require_pretrained=True,
        )

    def load_tokenizer(self) -> Any:
        text_config = self.config["model_cfg"].get("text_cfg", {})
        has_remote_files = "hf_tokenizer_name" in text_config or "tiktoken_bpe_path" in text_config
        is_from_hub = self.name.startswith("hf-hub:")
        try:
            if "SigLIP2" in (repository := text_config.get("hf_tokenizer_name", "")):
                local_file = self.files[0].with_name(TOKENIZER_FILE)
                file = local_file if local_file.exists() else download_file(repository, [TOKENIZER_FILE])
                return SiglipTokenizer(file, text_config["context_length"])
            return open_clip.get_tokenizer(self.name if is_from_hub and has_remote_files else self.architecture)
        except ModuleNotFoundError as error:
            raise InputError(
                f"the tokenizer of {self.name} needs the Python package {error.name}; install it or use another model"
            ) from error
        except Exception as error:  # each tokenizer library has its own exception types
            raise InputError(f"cannot load the tokenizer of {self.name}: {get_first_line(error)}") from error


class _SkipRedundantWrites(TorchFunctionMode):
    """Skips the random initialisation, and adopts the tensors of a memory-mapped file instead of copying them.

    Initialising and copying dominate the loading time. A mapped tower that never runs is never read from the disk.
    """

    def __init__(self, adopts_tensors: bool) -> None:
        self._adopts_tensors = adopts_tensors

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (init.normal_, init.uniform_, init.kaiming_uniform_):
            return kwargs["tensor"]
        if func in (Tensor.uniform_, Tensor.erfinv_):  # the slow steps of timm's truncated normal
            return args[0]
        if func is Tensor.copy_ and self._adopts_tensors and _can_adopt(*args[:2]):
            args[0].data = args[1]
            return args[0]
        return func(*args, **kwargs or {})


def _can_adopt(target: Tensor, source: Tensor) -> bool:
    has_same_layout = (target.shape, target.stride(), target.dtype) == (source.shape, source.stride(), source.dtype)
    return isinstance(target, Parameter) and has_same_layout


def _compute_cached_digest(path: Path) -> str:
    """Hash a file once for each size and change time: a large model takes over a second."""
    jobs = [(str(path), (status := path.stat()).st_size, status.st_mtime_ns, status.st_ctime_ns)]
    ((_, digest),) = CacheStore("embeddings").fetch(
        "weights", jobs, lambda _: [{jobs[0]: compute_file_digest(path).encode()}]
    )
    return digest.decode()


def find_weights(name: str) -> Weights:
    """Locate `ARCH:PRETRAINED`, `hf-hub:REPO` or `local-dir:DIR`, downloading it if need be."""
    return find_resized_weights(name, _find_open_clip_weights)


def find_resized_weights(name: str, find: Callable[[str], Weights]) -> Weights:
    """Call `find` with `name`, less its image size."""
    base_name, image_size = split_image_size(name)
    if image_size is None:
        return find(name)
    if image_size not in _IMAGE_SIZES:
        raise InputError(f"the image size of {name} must be in [{_IMAGE_SIZES[0]}, {_IMAGE_SIZES[-1]}] pixels")
    weights = find(base_name)
    return replace(weights, name=f"{weights.name}@{image_size}px", image_size=image_size)


def _find_open_clip_weights(name: str) -> Weights:
    scheme, _, location = name.partition(":")
    if not location:
        raise InputError(
            f"the model {name!r} names no weights: write it like ViT-B-16:openai, hf-hub:REPO or local-dir:DIR"
        )
    if scheme == "timm":
        raise InputError(f"{name} has no text tower; it serves as an --encoder, or to embed images")
    try:
        if directory := get_local_directory(name):
            return _find_local_weights(directory)
        if scheme == "hf-hub":
            config_file = download_file(location, [_CONFIG])
            weights_file = download_file(location, WEIGHT_FILES, revision=config_file.parent.name)
            return Weights(name, f"local-dir:{config_file.parent}", None, [weights_file], _read_config(config_file))
        return _find_registered_weights(scheme, location)
    except OSError as error:
        raise InputError(f"cannot find or download the model {name}: {get_first_line(error)}") from error


def _find_local_weights(directory: Path) -> Weights:
    name = f"local-dir:{directory}"
    config = _read_config(directory / _CONFIG)
    files = sorted(path for path in directory.iterdir() if path.suffix in _WEIGHT_SUFFIXES)
    if not files:
        raise InputError(f"{directory} holds no weights file, such as open_clip_model.safetensors")
    return Weights(name, name, None, files, config)


def _find_registered_weights(architecture: str, tag: str) -> Weights:
    architecture = architecture.replace("/", "-")
    model = open_clip.get_model_config(architecture)
    if model is None:
        raise InputError(f"open_clip has no architecture {architecture!r}; open_clip.list_pretrained() lists them")
    release = open_clip.get_pretrained_cfg(architecture, tag)
    if not release:
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(architecture)) or "none"
        raise InputError(f"{architecture} has no weights called {tag!r}; it has: {tags}")
    # The architecture's name does not determine the activation, and open_clip only warns about a mismatch.
    config = {
        "model_cfg": model | {"quick_gelu": release.get("quick_gelu", False)},
        "preprocess_cfg": {
            key: release[key] for key in ("mean", "std", "interpolation", "resize_mode") if key in release
        },
    }
    repository, _, file_name = release.get("hf_hub", "").rpartition("/")
    file_names = [str(Path(file_name).with_suffix(".safetensors")), file_name] if file_name else WEIGHT_FILES
    file = download_file(repository, file_names) if repository else Path(open_clip.download_pretrained(release))
    return Weights(f"{architecture}:{tag}", architecture, str(file), [file], config)


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
        return {"model_cfg": config["model_cfg"], "preprocess_cfg": config.get("preprocess_cfg", {})}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not an open_clip configuration: {error}") from error


def get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
