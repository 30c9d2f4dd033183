"""A `ClusterModel` as named arrays. The names are the keys of a saved `CategoryDiscovery`."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, get_type_hints

import numpy as np

from gcd_trainer.cluster.model import ClusterModel, Reference, fit_from_clusters
from gcd_trainer.cluster.space import Fusion


def flatten_arrays(instance: Any, prefix: str = "") -> dict[str, Any]:
    """Return the fields of nested dataclasses, under keys such as "reference.fusion.widths"."""
    arrays: dict[str, Any] = {}
    for field in fields(instance):
        value, key = getattr(instance, field.name), prefix + field.name
        arrays |= flatten_arrays(value, f"{key}.") if is_dataclass(value) else {key: value}
    return arrays


def restore_arrays[Instance](
    instance_type: type[Instance], arrays: Mapping[str, np.ndarray], prefix: str = ""
) -> Instance:
    values = {
        name: restore_arrays(hint, arrays, f"{prefix}{name}.")
        if hasattr(hint, "__dataclass_fields__")
        else (arrays[prefix + name].item() if hint is float else arrays[prefix + name])
        for name, hint in get_type_hints(instance_type).items()
    }
    return instance_type(**values)


def migrate_model(arrays: Mapping[str, np.ndarray]) -> ClusterModel:
    """Refit the mixture of a version 1 file, in its own feature space and from its clusters. It rejects no row."""
    fusion = Fusion(arrays["source_widths"], np.ones(len(arrays["source_widths"])), arrays["source_means"])
    features = arrays["features"].astype(np.float32)
    rows = np.arange(len(arrays["labels"]))
    neighbours = np.where(arrays["neighbours"] == rows[:, None], -1, arrays["neighbours"])
    reference = Reference(fusion, arrays["projection"], features, rows, rows, neighbours)
    return fit_from_clusters(reference, arrays["labels"], arrays["clusters"], len(arrays["centroids"]))
