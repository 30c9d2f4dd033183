"""Image embedding on a GPU from an empty cache, beside open_clip behind a DataLoader and the tower alone.

The weights are random and the photos synthetic, so nothing is downloaded.
"""

import os
import tempfile
from pathlib import Path

import click
import open_clip
import torch
from PIL import Image
from synthetic import write_photos, write_random_model
from timing import describe_machine, measure_seconds, print_row
from torch.utils.data import DataLoader
from torchvision.datasets import VisionDataset

from conceptfilter import list_images
from conceptfilter.clip import Clip

BATCH_SIZE = 256


class PhotoDataset(VisionDataset):
    def __init__(self, paths: list[Path], size: int) -> None:
        super().__init__(transform=open_clip.image_transform(size, is_train=False))
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.transform(Image.open(self.paths[index]))


@torch.no_grad()
def embed_batches(tower: torch.nn.Module, batches) -> torch.Tensor:
    return torch.cat([tower(pixels.cuda(non_blocking=True).bfloat16()) for pixels in batches]).cpu()


def compare_rates(architecture: str, paths: list[Path], directory: Path) -> None:
    clip = Clip(write_random_model(directory / architecture, architecture))
    tower = clip.encoder.weights.load().visual.to("cuda", torch.bfloat16)
    pixels = torch.randn(BATCH_SIZE, 3, 224, 224, device="cuda")
    loader = DataLoader(PhotoDataset(paths, 224), BATCH_SIZE, num_workers=os.cpu_count(), pin_memory=True)
    embed_batches(tower, [pixels] * 2)
    clip.embed_images(list_images(write_photos(directory / "warm-up", 8, 2, (300, 300))).paths)

    limit = 10 * BATCH_SIZE / measure_seconds(lambda: embed_batches(tower, [pixels] * 10))
    peer = len(paths) / measure_seconds(lambda: embed_batches(tower, loader))
    ours = len(paths) / measure_seconds(lambda: clip.embed_images(paths))
    print_row(architecture, round(ours), round(peer), round(limit), f"{ours / peer:.1f}x", f"{ours / limit:.0%}")


@click.command()
@click.option("--images", "image_count", default=20_000)
@click.option("--model", "architectures", multiple=True, default=("ViT-B-16-quickgelu", "ViT-L-14-quickgelu"))
def main(image_count: int, architectures: list[str]) -> None:
    describe_machine("torch", "open_clip_torch")
    click.echo(f"{torch.cuda.get_device_name()}\n")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["CONCEPTFILTER_CACHE"] = directory
        paths = list_images(write_photos(Path(directory, "photos"), image_count, 50)).paths
        print_row("model", "ours /s", "DataLoader /s", "tower alone /s", "over DataLoader", "of the tower")
        for architecture in architectures:
            compare_rates(architecture, paths, Path(directory))


if __name__ == "__main__":
    main()
