"""One step of gradient descent, in one process or across several."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from conceptfilter.runtime import SINGLE_PROCESS, all_gather_rows, copy_to_device
from gcd_trainer.settings import LossSettings, OptimiserSettings
from gcd_trainer.student.batches import Batch
from gcd_trainer.student.cuda_graph import CudaGraphRunner
from gcd_trainer.student.losses import Outputs, Targets, compute_loss_terms
from gcd_trainer.student.memory_bank import PredictionMemoryBank
from gcd_trainer.student.model import Student
from gcd_trainer.student.views import ViewSource


class TrainingData(NamedTuple):
    teacher_logits: np.ndarray  # (images, concepts)
    labels: np.ndarray  # (images,): -1 where unlabelled
    class_prior: np.ndarray  # (classes,): proportional to the expected fraction of a batch
    neighbours: np.ndarray  # (images, neighbour_count)


class TrainingStep:
    """The host never waits for the device within a step, so all values that change between steps are tensors."""

    def __init__(
        self, student: Student, views: ViewSource, data: TrainingData, loss: LossSettings, settings: OptimiserSettings
    ) -> None:
        self.student, self.views, self.settings, self._loss = student, views, settings, loss
        self._device, self._shard = device, shard = views.device, views.shard
        self._teacher_logits = torch.tensor(data.teacher_logits, device=device)
        self._labels = torch.tensor(data.labels, device=device)
        self._temperature = torch.zeros((), device=device)
        self._class_prior = torch.tensor(data.class_prior / data.class_prior.sum(), dtype=torch.float32, device=device)
        self.memory_bank = None
        if loss.neighbour_weight:
            self.memory_bank = PredictionMemoryBank(self._labels, data.neighbours, len(data.class_prior))
        groups = [{"params": group, "lr": torch.zeros((), device=device)} for group in student.get_parameter_groups()]
        self.optimiser = torch.optim.SGD(
            groups, momentum=settings.momentum, weight_decay=settings.weight_decay, fused=True
        )
        self._model: nn.Module = student if shard is SINGLE_PROCESS else DistributedDataParallel(student)
        self._run: Callable[..., dict[str, Tensor]] = self._run_optimiser_step
        is_capturable = device.type == "cuda" and shard is SINGLE_PROCESS and views.token_count and not student.text
        if settings.cuda_graph and is_capturable:
            self._run = CudaGraphRunner(self._run_optimiser_step, device)

    def set_epoch(self, epoch: int, epoch_count: int) -> None:
        settings = self.settings
        for group, rate in zip(self.optimiser.param_groups, (settings.block_rate, settings.head_rate), strict=True):
            group["lr"].fill_(rate * settings.get_rate_factor(epoch, epoch_count))
        self._temperature.fill_(self._loss.get_target_temperature(epoch))

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        """Return the loss terms. Each rank runs the student on its own images, and the loss on the whole batch."""
        images = np.tile(batch.images, 2)
        local = np.flatnonzero(images % self._shard.world_size == self._shard.rank)
        if len(local):
            tokens = None if batch.tokens is None else batch.tokens[local]
            views = self.views.gather(images[local], batch.views[local], tokens)
        else:  # this rank must still join the backward pass, so it runs an image whose outputs are discarded
            views = self.views.gather(np.array([self._shard.rank]), np.array([0]))
        return self._run(views, copy_to_device(local, self._device), copy_to_device(batch.images, self._device))

    def _run_optimiser_step(self, views: Tensor, local: Tensor, images: Tensor) -> dict[str, Tensor]:
        parts = self._model(views)
        outputs = Outputs(*(all_gather_rows(self._shard, part[: len(local)], local, 2 * len(images)) for part in parts))
        neighbour_targets = self.memory_bank.compute_targets(images) if self.memory_bank else None
        targets = Targets(self._teacher_logits[images], self._labels[images], self._class_prior, neighbour_targets)
        terms = compute_loss_terms(outputs, targets, self._loss, self._temperature)
        self.optimiser.zero_grad()
        # DDP averages the ranks' gradients, but they are parts of one sum.
        (torch.stack(list(terms.values())).sum() * self._shard.world_size).backward()
        if limit := self.settings.block_gradient_limit:
            nn.utils.clip_grad_norm_(self.optimiser.param_groups[0]["params"], limit)
        self.optimiser.step()
        if self.memory_bank:
            self.memory_bank.update(images, outputs.class_cosines)
        return {name: term.detach() for name, term in terms.items()}
