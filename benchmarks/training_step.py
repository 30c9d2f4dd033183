"""Steps of 128 images x 2 views on the token bank, beside the same step through the whole tower.

The weights are random and the photos synthetic, so nothing is downloaded. A GPU is used if there is one.
"""

import os
import tempfile
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import click
import numpy as np
import torch
from synthetic import write_photos, write_random_model
from timing import describe_machine, measure_seconds, print_row

from conceptfilter import ImageList, list_images
from conceptfilter.clip import Clip
from conceptfilter.encoders import unfreeze_last_block
from conceptfilter.images import create_unaugmented_views
from conceptfilter.runtime import SINGLE_PROCESS
from gcd_trainer import RECIPES, CategoryDiscovery, Recipe, SpectralGCD
from gcd_trainer.cluster.model import ClusterModel
from gcd_trainer.preparation import prepare_job
from gcd_trainer.student.batches import BatchSampler
from gcd_trainer.student.loop import Trainer
from gcd_trainer.student.model import Student
from gcd_trainer.student.step import TrainingData, TrainingStep
from gcd_trainer.student.views import ViewSource
from gcd_trainer.student_stage import StudentStage, plan_storage
from gcd_trainer.teacher import TeacherOutputs


class DecodedPixels(ViewSource):
    """One batch that is already decoded, so that the whole-tower step does not pay for decoding."""

    def __init__(self, clip: Clip, image_count: int) -> None:
        super().__init__(clip, image_count, token_count=None)
        self._pixels = torch.randn(256, 3, 224, 224, device=self.device)

    def gather(self, images, views, tokens=None) -> torch.Tensor:
        return self._pixels


class MicroBatchedTower(torch.nn.Module):
    """On a CPU a tower runs fastest on a few images at a time, so the whole-tower step does that too."""

    def __init__(self, tower: torch.nn.Module, batch_size: int) -> None:
        super().__init__()
        self.tower, self.batch_size = tower, batch_size

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.tower(part) for part in pixels.split(self.batch_size)])


def measure_step_seconds(trainer: Trainer, step_count: int, warm_up_count: int) -> float:
    indices = count()

    def run_steps(step_count: int) -> None:
        terms = [trainer.step(trainer.sampler.draw_batch(next(indices))) for _ in range(step_count)]
        for last in terms[-1:]:
            last["classification"].item()  # waits for the device

    run_steps(warm_up_count)
    return measure_seconds(lambda: run_steps(step_count), rest=0) / step_count


def measure_whole_tower_seconds(
    clip: Clip, teacher: TeacherOutputs, initial: ClusterModel, dtype: torch.dtype
) -> float:
    device, recipe, class_count = clip.encoder.device, RECIPES["reference"], initial.class_count
    on_gpu, visual = device.type != "cpu", unfreeze_last_block(clip.encoder.weights.load().visual)
    tower = MicroBatchedTower(visual, 256 if on_gpu else clip.images.batch_size)
    towers = SimpleNamespace(image_tower=tower, device=device, dtype=dtype)
    student = Student(towers, clip.embed_concepts(teacher.concepts), class_count, recipe)
    data = TrainingData(teacher.logits, initial.labels, np.ones(class_count), initial.reference.neighbours)
    step = TrainingStep(student, DecodedPixels(clip, len(initial.labels)), data, recipe, recipe)
    trainer = Trainer(step, BatchSampler(initial.labels, recipe.batch_size, None, recipe, 0))
    return measure_step_seconds(trainer, *((20, 5) if on_gpu else (1, 0)))


def measure_recipe(
    recipe: Recipe, model: str, images: ImageList, teacher: TeacherOutputs, initial: ClusterModel, output: Path | None
) -> tuple[float, ...]:
    """Return the seconds of a step and of building the token bank. With `output`, also those of the whole loop."""
    options = SpectralGCD(concepts=teacher.concepts, teacher=model, student=model, recipe=recipe).get_params()
    job, views, stages = prepare_job(images, SINGLE_PROCESS, **options), create_unaugmented_views(images.paths), []
    bank = measure_seconds(lambda: stages.append(StudentStage(job, images, views, plan_storage(job), teacher, initial)))
    train = partial(stages[0].train, None, lambda checkpoint: output.write_bytes(checkpoint.encode()))
    loop = [measure_seconds(train)] if output else []
    return measure_step_seconds(stages[0].trainer, 40 if job.towers.device.type == "cpu" else 500, 5), bank, *loop


@click.command()
@click.option("--images", "image_count", default=128, help="CUB has 5994.")
@click.option("--classes", "class_count", default=50, help="CUB has 200.")
@click.option("--concepts", "concept_count", default=120)
@click.option("--loop", is_flag=True, help="Also time each recipe's whole loop, with scoring and checkpoints.")
def main(image_count: int, class_count: int, concept_count: int, loop: bool) -> None:
    describe_machine("torch", "open_clip_torch")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["CONCEPTFILTER_CACHE"] = directory
        clip = Clip(model := write_random_model(Path(directory, "model")))
        images = list_images(write_photos(Path(directory, "photos"), image_count, class_count))
        logits = np.random.default_rng(0).normal(25, 3, (image_count, concept_count)).astype(np.float32)
        concepts = [f"concept {index}" for index in range(concept_count)]
        teacher = TeacherOutputs(concepts, logits / 100, np.eye(concept_count, dtype=np.float32), None)
        initial = CategoryDiscovery(class_count).fit(logits, images.labels).model_

        on_cuda, dtypes = clip.encoder.device.type == "cuda", dict.fromkeys([torch.float32, clip.encoder.dtype])
        baselines = {dtype: measure_whole_tower_seconds(clip, teacher, initial, dtype) for dtype in dtypes}
        click.echo(f"{torch.cuda.get_device_name() if on_cuda else clip.encoder.device}, {clip.encoder.dtype}\n")
        print_row("step", "ms", "times faster", "bank s", "loop s")
        for dtype, seconds in baselines.items():
            print_row(f"whole tower, {dtype}", f"{1000 * seconds:.1f}")
        for name in ("default", "reference"):
            for uses_graph in (False, True)[: 1 + on_cuda]:
                recipe, output = replace(RECIPES[name], cuda_graph=uses_graph), Path(directory, "checkpoint")
                step, *totals = measure_recipe(recipe, model, images, teacher, initial, output if loop else None)
                ratios = ", ".join(f"{seconds / step:.0f}" for seconds in baselines.values())
                print_row(f"{name}{', CUDA graph' * uses_graph}", 1000 * step, ratios, *totals)


if __name__ == "__main__":
    main()
