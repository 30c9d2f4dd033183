"""The rows of a CSV manifest, a Label Studio export or a COCO file."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from conceptfilter.errors import InputError
from conceptfilter.io.tables import find_table, pick_cells, read_text
from conceptfilter.runtime import log

# In order of precedence, and without spaces, hyphens and underscores.
_PATH_HEADERS = ("path", "filepath", "imagepath", "filename", "file", "image", "imagename", "img", "imageid", "id")
_LABEL_HEADERS = (
    *("label", "labels", "classname", "class", "categoryname", "category", "choice"),
    *("classid", "categoryid", "target"),
)
_LABEL_STUDIO_PREFIX = re.compile(r"(https?://[^/]+)?/data/(local-files/?\?d=|upload/\d+/([0-9a-f]{8}-)?)")


class ManifestRow(NamedTuple):
    location: str  # for error messages
    name: str
    label: str
    truth: str


def read_manifest(path: Path, encoding: str) -> list[ManifestRow]:
    if path.suffix.lower() == ".json":
        return _read_coco(path, read_text(path, encoding))
    return list(_read_csv(path, encoding))


def _read_csv(path: Path, encoding: str) -> Iterator[ManifestRow]:
    text = read_text(path, encoding, errors="surrogateescape")  # file names need not be valid text
    # A title above the header may consist of one of the other words.
    table = find_table(path, text, lambda keys: "path" in keys)
    table = table or find_table(path, text, lambda keys: not set(keys).isdisjoint(_PATH_HEADERS))
    if table is None:
        read_text(path, encoding)  # a wrong encoding is the likelier cause, if this raises
        raise InputError(f"{path} needs the header path,label (and optionally truth)")
    keys, rows = table
    path_key = next(key for key in _PATH_HEADERS if key in keys)
    label_key = next((key for key in _LABEL_HEADERS if key in keys), "label")
    if label_key not in keys and set(keys) - {path_key, "truth"}:
        hint = "; to correct predictions, fill in the run's corrections.csv" if "cluster" in keys else ""
        raise InputError(f"{path} has no column 'label', only: {', '.join(keys)}{hint}")
    is_label_studio = "annotationid" in keys
    for row in rows:
        name, label, truth = pick_cells(path, keys, row, [path_key, label_key, "truth"])
        location = f"{path}, line {row.line}"
        if re.search("[\udc80-\udcff]", label + truth):
            read_text(path, encoding)  # raises the error about the encoding
        if prefix := _LABEL_STUDIO_PREFIX.match(name):
            name = unquote(name[prefix.end() :])
        if is_label_studio and label.startswith(("[", "{")):
            label = _choose_single_label(_collect_annotation_labels(_parse_json(location, label)), location)
        yield ManifestRow(location, name, label, truth)


def _read_coco(path: Path, text: str) -> list[ManifestRow]:
    content, labels = _parse_json(str(path), text), defaultdict(set)
    try:
        categories = {str(category["id"]): str(category["name"]) for category in content.get("categories", [])}
        for annotation in content.get("annotations", []):
            labels[str(annotation["image_id"])].add(categories[str(annotation["category_id"])])
        names = {str(image["id"]): str(image["file_name"]) for image in content["images"]}
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a COCO file with images, annotations and categories ({error!r})") from error
    locations = {key: f"{path}, image {key}" for key in names}
    return [
        ManifestRow(locations[key], name, _choose_single_label(labels[key], locations[key]), "")
        for key, name in names.items()
    ]


def _parse_json(location: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{location} is not valid JSON: {error}") from error


def _collect_annotation_labels(annotation: Any) -> set[str]:
    """Label Studio lists labels under "choices", or under a key such as "rectanglelabels" for each region."""
    regions = [
        region for region in (annotation if isinstance(annotation, list) else [annotation]) if isinstance(region, dict)
    ]
    lists = [value for region in regions for key, value in region.items() if key.endswith(("choices", "labels"))]
    return {str(label) for labels in lists for label in labels}


def _choose_single_label(labels: set[str], location: str) -> str:
    if len(labels) > 1:
        log.warning(f"{location} has several classes ({', '.join(sorted(labels))}), so it counts as unlabelled.")
    return min(labels) if len(labels) == 1 else ""
