"""An estimate of the accuracy, from answers about random unconfirmed photos."""

from collections.abc import Sequence
from itertools import dropwhile, takewhile
from typing import Any

import numpy as np
from scipy.stats import binomtest

from gcd_trainer.annotations import Annotation


def draw_check_row(is_confirmed: np.ndarray, is_skipped: np.ndarray) -> int | None:
    """Return the first unconfirmed row of a fixed random order, so that a reload cannot draw another."""
    order = np.random.default_rng(0).permutation(len(is_confirmed))
    rows = order[~(is_confirmed | is_skipped)[order]]
    return int(rows[0]) if len(rows) else None


def estimate_accuracy(annotations: Sequence[Annotation], confirmed_fraction: float) -> dict[str, Any] | None:
    """Return the fraction of all labels that are right, with its 95% Wilson interval. Confirmed labels count as right.

    Only the latest uninterrupted series of checks counts, since other edits change the unconfirmed population.
    """
    outcomes = dropwhile(lambda outcome: outcome is None, (item.was_correct for item in reversed(annotations)))
    series = list(takewhile(lambda outcome: outcome is not None, outcomes))
    if not series:
        return None
    test = binomtest(series.count(True), len(series))
    values = dict(zip(("estimate", "low", "high"), (test.statistic, *test.proportion_ci(method="wilson")), strict=True))
    return {name: float(confirmed_fraction + (1 - confirmed_fraction) * value) for name, value in values.items()} | {
        "checked": test.n,
        "correct": test.k,
        "isCurrent": annotations[-1].was_correct is not None,
    }
