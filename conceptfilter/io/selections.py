"""`selected.txt`: one concept on each line, best first."""

__lazy_modules__ = ["conceptfilter.filtering"]

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from conceptfilter import defaults
from conceptfilter.errors import InputError
from conceptfilter.filtering import BaseSelector
from conceptfilter.io.dictionaries import read_concepts
from conceptfilter.io.outputs import find_unused_path, open_atomic, require_suffix, write_atomic
from conceptfilter.io.sidecars import Origin, Sidecar, encode_sidecar, read_sidecar, write_sidecar
from conceptfilter.names import deduplicate_names, normalise_name
from conceptfilter.runtime.progress import log


def save_selection(path: str | os.PathLike[str], selector: BaseSelector, origin: Origin | None = None) -> None:
    """Write a fitted selector's concepts, or their column indices if it has no names, and the sidecar.

    A file at `path` that the user wrote or edited is first copied to `NAME-replaced-N.txt`.
    """
    selector.check_fitted()
    path = Path(path)
    require_suffix(path, ".txt")
    content, sidecar = encode_selection(selector, origin or Origin())
    with open_atomic(path, durable=False) as file:
        if path.exists() and path.read_bytes() not in (b"", content) and not _is_generated(path):
            write_atomic(backup_path := find_unused_path(path, "replaced"), path.read_bytes())
            log.warning(f"{path} was written or edited by you; its previous content is now in {backup_path}.")
        file.write(content)
        write_sidecar(path, file, sidecar)


def encode_selection(selector: BaseSelector, origin: Origin) -> tuple[bytes, bytes]:
    """Return the contents of the selection file and of its sidecar."""
    lines = [normalise_name(selector.get_concept_name(column)) for column in selector.selected_]
    settings = {
        "method": selector.method,
        "beta_e": float(selector.beta_e),
        "beta_c": float(selector.beta_c),
        "temperature": float(selector.temperature) if selector.scale_ == "cosines" else None,
        "scale": selector.scale_,
        "solver": selector.solver_,
        "components": selector.n_components_,
        "residual": selector.residual_,
    }
    concepts = None if selector.concepts_ is None else lines
    content = _encode_lines(lines)
    fingerprint = None if concepts else hashlib.sha256(content).hexdigest()
    return content, encode_sidecar(Sidecar("selected concepts", origin, fingerprint, settings, concepts))


def load_selection(path: str | os.PathLike[str], encoding: str = defaults.ENCODING) -> tuple[list[str], Origin]:
    """Read a selection, edited or not, or any other dictionary. Return its concepts and its recorded origin."""
    sidecar = read_sidecar(Path(path), "selected concepts")
    # An unmodified selection is UTF-8, whatever the encoding of the user's other files.
    concepts = deduplicate_names(read_concepts(path, "utf-8" if _is_unmodified(Path(path), sidecar) else encoding))
    if sidecar.concepts is None and all(concept.isdigit() for concept in concepts):
        raise InputError(f"{path} contains column numbers, not concepts; select again with --concepts to name them")
    return concepts, sidecar.origin


def _is_generated(path: Path) -> bool:
    with suppress(InputError):
        return _is_unmodified(path, read_sidecar(path, "selected concepts"))
    return False


def _is_unmodified(path: Path, sidecar: Sidecar) -> bool:
    if sidecar.concepts is None:
        return sidecar.fingerprint == hashlib.sha256(path.read_bytes()).hexdigest()
    return path.read_bytes() == _encode_lines(sidecar.concepts)


def _encode_lines(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()
