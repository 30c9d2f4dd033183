"""The training loop."""

import time
from collections.abc import Callable

import numpy as np
import torch

from conceptfilter import InputError
from conceptfilter.runtime import create_progress_bar
from gcd_trainer.checkpoint import Checkpoint
from gcd_trainer.student.batches import BatchSampler
from gcd_trainer.student.step import TrainingStep

_CHECKPOINT_INTERVAL_SECONDS = 5


class Trainer:
    def __init__(self, step: TrainingStep, sampler: BatchSampler) -> None:
        self.step, self.sampler, self._student = step, sampler, step.student
        self.history: list[dict[str, float]] = []  # the mean losses and the scores of each epoch
        self.epoch_count = step.settings.count_epochs(step.views.image_count)
        self.steps_per_epoch = step.settings.count_steps_per_epoch(step.views.image_count)

    def fit(
        self,
        before_epoch: Callable[[int], None],
        compute_scores: Callable[[], dict[str, float]],
        save: Callable[[Checkpoint], None] | None,
    ) -> None:
        """Train the remaining epochs. `save` is called so often that a kill loses a few seconds or one epoch."""
        last_save = time.monotonic()
        with create_progress_bar("Training", self.epoch_count, "epochs", initial=len(self.history)) as bar:
            for epoch in range(len(self.history), self.epoch_count):
                start = time.monotonic()
                before_epoch(epoch)
                self.history.append(self._run_epoch(epoch) | compute_scores())
                is_due = 2 * time.monotonic() - start - last_save > _CHECKPOINT_INTERVAL_SECONDS  # after the next one
                if save and (is_due or epoch == self.epoch_count - 1):
                    save(self.create_checkpoint())
                    last_save = time.monotonic()
                bar.set_postfix(loss=self.history[-1]["loss"], refresh=False)
                bar.update()

    def create_checkpoint(self) -> Checkpoint:
        weights = {name: _copy_to_host(tensor) for name, tensor in self._student.get_trained_state().items()}
        if len(self.history) == self.epoch_count:
            return Checkpoint(weights, self.history)
        state, memory_bank = self.step.optimiser.state, self.step.memory_bank
        momentum = {
            name: _copy_to_host(state[parameter]["momentum_buffer"])
            for name, parameter in self._student.named_parameters()
            if "momentum_buffer" in state.get(parameter, {})
        }
        return Checkpoint(weights, self.history, momentum, _copy_to_host(memory_bank.table) if memory_bank else None)

    def resume(self, checkpoint: Checkpoint) -> None:
        self._student.load_trained_state(checkpoint.weights)
        self.history = checkpoint.history
        for name, momentum in checkpoint.momentum.items():
            parameter = self._student.get_parameter(name)
            self.step.optimiser.state[parameter]["momentum_buffer"] = torch.tensor(momentum, device=parameter.device)
        if self.step.memory_bank and checkpoint.memory_bank is not None:
            self.step.memory_bank.table.copy_(torch.from_numpy(checkpoint.memory_bank))

    def _run_epoch(self, epoch: int) -> dict[str, float]:
        self.step.set_epoch(epoch, self.epoch_count)
        first_step = epoch * self.steps_per_epoch
        steps = [self.step(self.sampler.draw_batch(first_step + index)) for index in range(self.steps_per_epoch)]
        means = {name: torch.stack([terms[name] for terms in steps]).mean().item() for name in steps[0]}
        for name, mean in means.items():
            require_finite(f"the {name} loss in epoch {epoch + 1}", mean)
        self._student.refresh_concepts()
        return {"epoch": epoch + 1, "loss": sum(means.values())} | means


def require_finite(description: str, values: float | np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise InputError(f"training diverged: {description} is not finite; decrease head_rate and block_rate")


def _copy_to_host(tensor: torch.Tensor) -> np.ndarray:
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format).numpy()
