"""Model files from the Hugging Face Hub. A file that is already downloaded needs no request."""

from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import RemoteEntryNotFoundError

from conceptfilter.errors import InputError

WEIGHT_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")


def download_file(repository: str, file_names: Sequence[str], revision: str | None = None) -> Path:
    """Return the local path of the first of `file_names` that `repository` has."""
    for name in file_names:
        # Even with `local_files_only`, the first `hf_hub_download` of a process makes a request for its headers.
        if isinstance(path := huggingface_hub.try_to_load_from_cache(repository, name, revision=revision), str):
            return Path(path)
    for name in file_names:
        try:
            return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))
        except RemoteEntryNotFoundError:
            continue
        except Exception as error:  # the hub's client wraps an HTTP error in one about the connection
            if HTTPStatus.TOO_MANY_REQUESTS in map(_get_status_code, (error, error.__cause__)):
                raise InputError(
                    f"huggingface.co is rate-limiting the download of {repository} (HTTP 429); try again in a few "
                    "minutes, or set HF_TOKEN for a higher limit"
                ) from error
            raise OSError(str(error)) from error
    raise FileNotFoundError(f"{repository} has none of the files {', '.join(file_names)}")


def _get_status_code(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
