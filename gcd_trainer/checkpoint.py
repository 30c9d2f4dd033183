"""The state of training as one safetensors file, which loads without pickle and without torch."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy

from conceptfilter import InputError

_MEMORY_BANK_KEY = "beliefs/table"


@dataclass(frozen=True)
class Checkpoint:
    weights: dict[str, np.ndarray]
    history: list[dict[str, float]]  # one entry for each finished epoch
    # These two are omitted once training has finished.
    momentum: dict[str, np.ndarray] = field(default_factory=dict)
    memory_bank: np.ndarray | None = None

    @property
    def is_finished(self) -> bool:
        return not self.momentum and self.memory_bank is None

    def encode(self) -> bytes:
        groups = {"weights": self.weights, "momentum": self.momentum}
        arrays = {f"{group}/{name}": array for group, members in groups.items() for name, array in members.items()}
        arrays |= {} if self.memory_bank is None else {_MEMORY_BANK_KEY: self.memory_bank}
        return safetensors.numpy.save(arrays, {"history": json.dumps(self.history)})

    @classmethod
    def load(cls, path: Path) -> Self:
        """Copy the arrays out of the file: Windows cannot replace a file that is still mapped."""
        groups: dict[str, dict[str, np.ndarray]] = {"weights": {}, "momentum": {}}
        try:
            with safetensors.safe_open(path, "numpy") as file:
                arrays = {key: np.array(file.get_tensor(key)) for key in file.offset_keys()}
                history = json.loads(file.metadata()["history"])
            memory_bank = arrays.pop(_MEMORY_BANK_KEY, None)
            for key, array in arrays.items():
                group, _, name = key.partition("/")
                groups[group][name] = array
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged ({error}); delete it to train again") from error
        return cls(groups["weights"], history, groups["momentum"], memory_bank)
