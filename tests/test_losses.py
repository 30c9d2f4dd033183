"""Each loss against its formula, written as loops."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from gcd_trainer import RECIPES, cluster_accuracy
from gcd_trainer.student.losses import Outputs, Targets, compute_loss_terms

B = 6


def compute_mean(values):
    values = list(values)
    return sum(values) / len(values) if values else torch.tensor(0.0, dtype=torch.float64)


def compute_cross_entropy(target, prediction):
    return -(target * prediction.log()).sum()


def compute_contrastive_loss(w, rows, positives, temperature):
    def compute_term(i, p):
        denominator = sum(torch.exp(w[i] @ w[j] / temperature) for j in rows if j != i)
        return -torch.log(torch.exp(w[i] @ w[p] / temperature) / denominator)

    return compute_mean(compute_mean(compute_term(i, p) for p in positives(i)) for i in rows)


def compute_reference_terms(outputs, targets, recipe, target_temperature):
    teacher, labels, class_prior, neighbour_targets = targets
    rows, weight = range(2 * B), recipe.supervised_weight
    labelled = [i for i in rows if labels[i % B] >= 0]
    other_view = lambda i: [(i + B) % (2 * B)]  # noqa: E731
    same_class = lambda i: [j for j in labelled if j != i and labels[j % B] == labels[i % B]]  # noqa: E731
    p = (outputs.class_cosines / 0.1).softmax(1)
    sharp = (outputs.class_cosines / target_temperature).softmax(1).detach()
    student, teacher_probabilities = outputs.similarities.softmax(1), teacher.softmax(1).repeat(2, 1)
    kl, average, w = recipe.divergence == "kl", p.mean(0), outputs.projections
    return {
        "classification": weight * compute_mean(-p[i, labels[i % B]].log() for i in labelled),
        "self_distillation": (1 - weight)
        * compute_mean(compute_cross_entropy(sharp[other_view(i)[0]], p[i]) for i in rows),
        "imbalance": (1 - weight)
        * recipe.entropy_weight
        * (compute_cross_entropy(average, class_prior) - compute_cross_entropy(average, average)),
        "neighbours": recipe.neighbour_weight
        * compute_mean(compute_cross_entropy(neighbour_targets[i % B], p[i]) for i in rows),
        "supervised_contrast": weight
        * compute_contrastive_loss(w, labelled, same_class, recipe.supervised_temperature),
        "unsupervised_contrast": (1 - weight)
        * compute_contrastive_loss(w, rows, other_view, recipe.unsupervised_temperature),
        "forward_distillation": compute_mean(
            compute_cross_entropy(teacher_probabilities[i], student[i])
            - kl * compute_cross_entropy(teacher_probabilities[i], teacher_probabilities[i])
            for i in rows
        ),
        "reverse_distillation": compute_mean(
            compute_cross_entropy(student[i], teacher_probabilities[i])
            - kl * compute_cross_entropy(student[i], student[i])
            for i in rows
        ),
    }


@pytest.mark.parametrize("name", ["reference", "paper", "default"])
@pytest.mark.parametrize("labels", [[0, 1, 0, -1, -1, -1], [-1] * B, [2, -1, -1, -1, -1, -1], [0, 1, 2, 0, 1, 1]])
@pytest.mark.parametrize("seed", range(2))
def test_terms_and_gradients_follow_the_formulas(name, labels, seed):
    torch.manual_seed(seed)
    random = lambda *shape: torch.randn(*shape, dtype=torch.float64)  # noqa: E731
    outputs = Outputs(3 * random(2 * B, 7), random(2 * B, 4).tanh(), F.normalize(random(2 * B, 5)))
    for tensor in outputs:
        tensor.requires_grad_()
    targets = Targets(3 * random(B, 7), torch.tensor(labels), random(4).softmax(0), random(B, 4).softmax(1))
    arguments = outputs, targets, replace(RECIPES[name], entropy_weight=2), 0.05
    actual, expected = compute_loss_terms(*arguments), compute_reference_terms(*arguments)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(sum(terms.values()), outputs) for terms in (actual, expected)))


def test_schedules():
    recipe = RECIPES["reference"]
    assert [recipe.get_target_temperature(epoch) for epoch in (0, 29, 199)] == pytest.approx([0.07, 0.04, 0.04])
    assert [recipe.get_rate_factor(epoch, 200) for epoch in (0, 100, 200)] == pytest.approx([1, 0.5005, 0.001])
    assert (recipe.count_steps_per_epoch(100), recipe.count_steps_per_epoch(5994)) == (1, 46)


def test_old_and_new_share_one_matching():
    # Matched separately, both parts would score 100.
    assert cluster_accuracy([0, 0, 0, 0, 0], "aaabb", {"a"}) == {"all": 60, "old": 100, "new": 0}
    assert cluster_accuracy([4, 4, 1, 2], "aaaa", set()) == {"all": 50, "old": None, "new": 50}
