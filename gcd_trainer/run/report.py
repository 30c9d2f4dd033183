"""`report.html`: one file with embedded thumbnails, whose size does not grow with the number of images."""

__lazy_modules__ = ["gcd_trainer.run.cluster_map", "jinja2"]

import base64
import io
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from conceptfilter import InputError
from conceptfilter.images import THREAD_COUNT, ImageSource, decode_image
from gcd_trainer.cluster.result import ClusteringResult
from gcd_trainer.run.cluster_map import compute_2d_layout
from gcd_trainer.run.documents import Clusters

_MAX_THUMBNAILS = 2400  # for all clusters together
_THUMBNAIL_SIDE, _DISPLAYED_SIDE = 128, 96
_MAX_SUSPECTED_ERRORS = 60
_MAX_MAP_POINTS = 6000


def render_report(
    sources: Sequence[ImageSource],
    result: ClusteringResult,
    clusters: Clusters,
    metrics: Mapping[str, Any],
    curves: bytes | None,
) -> bytes:
    cards, suspected_errors = _describe_clusters(result, clusters), clusters.suspects
    shown_rows = {row for card in cards for row in (*card["typical"], *card["doubtful"])}
    shown_rows |= {row for row, _ in suspected_errors[:_MAX_SUSPECTED_ERRORS]}
    with ThreadPoolExecutor(1) as pool:  # the thumbnails are decoded while the map is computed
        images = pool.submit(_describe_images, sources, sorted(shown_rows), result)
        cards = _add_map_points(cards, result) if cards else []
    new = [card for card in cards if not card["is_known"]]
    known = [card for card in cards if card["is_known"]]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gcd_trainer.run", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = environment.get_template("report.html.jinja").render(
        metrics=metrics,
        new=new,
        known=known,
        captioned=_choose_captioned_clusters(new + known),
        names=clusters.names,
        images=images.result(),
        suspected_errors=suspected_errors[:_MAX_SUSPECTED_ERRORS],
        suspected_error_count=len(suspected_errors),
        curves=curves and base64.b64encode(curves).decode(),
    )
    return page.encode(errors="replace")


def _describe_clusters(result: ClusteringResult, clusters: Clusters) -> list[dict[str, Any]]:
    """List the non-empty clusters, the largest first."""
    non_empty = [index for index, rows in enumerate(result.members) if len(rows)]
    if not non_empty:
        return []
    doubtful_count = int(np.clip(_MAX_THUMBNAILS // (3 * len(non_empty)), 1, 4))

    def describe_cluster(index: int) -> dict[str, Any]:
        rows = result.members[index]
        unlabelled = rows[result.labels[rows] < 0]
        doubtful = unlabelled[::-1][: min(doubtful_count, len(unlabelled) // 3)]
        # Prefer unlabelled images: the user knows the labelled ones.
        typical = (unlabelled[: len(unlabelled) - len(doubtful)] if len(unlabelled) else rows)[: 2 * doubtful_count]
        return {
            "index": index,
            "is_known": result.is_known[index],
            "name": clusters.names[index],
            "runners_up": clusters.runners_up[index],
            "distinctive": clusters.distinctive[index],
            "size": len(rows),
            "labelled": len(rows) - len(unlabelled),
            "typical": typical.tolist(),
            "doubtful": doubtful.tolist(),
        }

    return sorted(map(describe_cluster, non_empty), key=lambda card: -card["size"])


def _add_map_points(cards: list[dict[str, Any]], result: ClusteringResult) -> list[dict[str, Any]]:
    """Every cluster has points on the map, however small it is."""
    fraction = min(_MAX_MAP_POINTS / len(result.labels), 1)
    rng = np.random.default_rng(0)
    rows = np.concatenate([rng.permutation(members)[: 3 + int(fraction * len(members))] for members in result.members])
    layout = compute_2d_layout(result.model.reference.features, result.clusters, rows)
    pixels = (layout * (820, 520) + (90, 30)).round().astype(int)
    return [
        card | {"points": points.tolist(), "centre": np.median(points, axis=0).astype(int).tolist()}
        for card in cards
        for points in [pixels[result.clusters[rows] == card["index"]]]
    ]


def _choose_captioned_clusters(cards: Sequence[Mapping[str, Any]]) -> set[int]:
    """Choose greedily, in order, the clusters whose names fit on the map without overlap."""
    boxes: dict[int, tuple[int, int, float]] = {}
    for card in cards:
        (x, y), half_width = card["centre"], 3.3 * min(len(card["name"]), 32) + 10
        if all(abs(x - box[0]) > half_width + box[2] or abs(y - box[1]) > 24 for box in boxes.values()):
            boxes[card["index"]] = x, y, half_width
    return set(boxes)


def _describe_images(
    sources: Sequence[ImageSource], rows: Sequence[int], result: ClusteringResult
) -> dict[int, dict[str, Any]]:
    """Reports are shared, so file names omit the directories that all images have in common."""
    depth = _count_common_parts([source for source in sources if isinstance(source, Path)])
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        thumbnails = pool.map(_encode_thumbnail, [sources[row] for row in rows])
    return {
        row: {
            "file": Path(*source.parts[depth:]) if isinstance(source := sources[row], Path) else source,
            "thumbnail": thumbnail,
            "cluster": result.clusters[row],
            "confidence": result.confidence[row],
        }
        for row, thumbnail in zip(rows, thumbnails, strict=True)
    }


def _count_common_parts(paths: Sequence[PurePath]) -> int:
    """`os.path.commonpath` would raise for paths on several drives."""
    levels = zip(*{path.parts[:-1] for path in paths}, strict=False)
    return len(list(takewhile(lambda parts: len(set(parts)) == 1, levels)))


def _encode_thumbnail(source: ImageSource) -> str:
    try:
        image = decode_image(source, _DISPLAYED_SIDE)
    except InputError:  # a run from embeddings needs no image files
        return ""
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return base64.b64encode(encode_jpeg(image, quality=70)).decode()


def encode_jpeg(image: Image.Image, quality: int) -> bytes:
    """Encode the pixels without the image's metadata."""
    Image.fromarray(np.asarray(image)).save(content := io.BytesIO(), "JPEG", quality=quality)
    return content.getvalue()
