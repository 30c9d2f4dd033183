"""The objective (eq. 1, 2, 5, 10, 11).

A batch has 2B rows: the first views of B images, then their second views. A label of -1 means unlabelled.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gcd_trainer.settings import LossSettings


class Outputs(NamedTuple):
    similarities: Tensor  # (2B, concepts): z, as logits
    class_cosines: Tensor  # (2B, classes)
    projections: Tensor  # (2B, width): w, of unit length


class Targets(NamedTuple):
    teacher_logits: Tensor  # (B, concepts)
    labels: Tensor  # (B,)
    class_prior: Tensor  # (classes,): the expected fraction of a batch in each class
    neighbour_targets: Tensor | None = None  # (B, classes)


def compute_loss_terms(
    outputs: Outputs, targets: Targets, settings: LossSettings, target_temperature: float | Tensor
) -> dict[str, Tensor]:
    """Eq. 11 as weighted terms whose sum is the loss. Their names are columns of `log.csv`."""
    supervised, unsupervised = settings.supervised_weight, 1 - settings.supervised_weight
    labels = targets.labels.repeat(2)
    images = torch.arange(len(targets.labels), device=targets.labels.device).repeat(2)
    logits, sharp_logits = (outputs.class_cosines / t for t in (settings.classifier_temperature, target_temperature))
    supervised_contrast = compute_contrastive_loss(outputs.projections, labels, settings.supervised_temperature)
    unsupervised_contrast = compute_contrastive_loss(outputs.projections, images, settings.unsupervised_temperature)
    terms = {
        "classification": supervised * compute_classification_loss(logits, labels),
        "self_distillation": unsupervised * compute_self_distillation_loss(logits, sharp_logits),
        "imbalance": unsupervised * settings.entropy_weight * compute_prior_kl_loss(logits, targets.class_prior),
        "supervised_contrast": supervised * supervised_contrast,
        "unsupervised_contrast": unsupervised * unsupervised_contrast,
    }
    if targets.neighbour_targets is not None:
        neighbour_targets = targets.neighbour_targets.repeat(2, 1)
        terms["neighbours"] = settings.neighbour_weight * F.cross_entropy(logits, neighbour_targets)
    student = outputs.similarities.log_softmax(dim=1)
    teacher = targets.teacher_logits.repeat(2, 1).log_softmax(dim=1)
    for direction, pair in {"forward": (teacher, student), "reverse": (student, teacher)}.items():
        if settings.distillation in (direction, "both"):
            terms[f"{direction}_distillation"] = compute_distillation_loss(*pair, settings.divergence == "kl")
    return terms


def compute_contrastive_loss(projections: Tensor, groups: Tensor, temperature: float) -> Tensor:
    """Eq. 1. Rows of `projections` (2B, width) with equal `groups` (2B,) are positives. Group -1 is ignored."""
    is_included = groups >= 0
    is_candidate = is_included & ~torch.eye(len(groups), dtype=torch.bool, device=groups.device)
    is_positive = is_candidate & (groups[:, None] == groups)
    logits = projections @ projections.T / temperature
    log_probabilities = logits.masked_fill(~is_candidate, torch.finfo(logits.dtype).min).log_softmax(dim=1)
    row_losses = -log_probabilities.where(is_positive, 0).sum(dim=1) / is_positive.sum(dim=1).clamp(min=1)
    return row_losses.sum() / is_included.sum().clamp(min=1)


def compute_classification_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Eq. 2, supervised: the cross-entropy of the labelled rows, or zero if there are none."""
    return F.cross_entropy(logits, labels, ignore_index=-1, reduction="sum") / (labels >= 0).sum().clamp(min=1)


def compute_self_distillation_loss(logits: Tensor, sharp_logits: Tensor) -> Tensor:
    """Eq. 2, unsupervised: each view's target is the other view's sharpened prediction. Both are (2B, classes)."""
    return F.cross_entropy(logits, sharp_logits.detach().softmax(dim=1).roll(len(logits) // 2, dims=0))


def compute_prior_kl_loss(logits: Tensor, class_prior: Tensor) -> Tensor:
    """The KL divergence of the mean prediction from `class_prior`; if uniform, eq. 2's regulariser plus a constant."""
    log_mean = logits.log_softmax(dim=1).logsumexp(dim=0) - math.log(len(logits))
    return (log_mean.exp() * (log_mean - class_prior.log())).sum()


def compute_distillation_loss(log_p: Tensor, log_q: Tensor, use_kl: bool) -> Tensor:
    """Eq. 10 in one direction, on log-probabilities (2B, concepts): KL(p || q), or the cross-entropy H(p, q)."""
    return (log_p.exp() * (log_p - log_q if use_kl else -log_q)).sum(dim=1).mean()
