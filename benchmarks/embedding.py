"""Embedding from an empty cache, beside open_clip's plain float32 calls. Both sides decode and tokenize."""

import os
import tempfile
from pathlib import Path

import click
import numpy as np
import open_clip
import torch
from PIL import Image
from timing import data_argument, describe_machine, measure_seconds, print_row

from conceptfilter import list_images, load_dictionary
from conceptfilter.clip import Clip


@torch.no_grad()
def embed_with_open_clip(encode, prepare, items: list, batch: int) -> np.ndarray:
    parts = (encode(prepare(items[start : start + batch]), normalize=True) for start in range(0, len(items), batch))
    return torch.cat(list(parts)).cpu().numpy()


def compare_rates(kind: str, ours, theirs, items: list, stride: int) -> None:
    """The plain calls cost the same for every item, so they get a sample."""
    results = {}
    fast = len(items) / measure_seconds(lambda: results.update(ours=ours(items)))
    warm = len(items) / measure_seconds(lambda: ours(items))
    plain = len(items[::stride]) / measure_seconds(lambda: results.update(theirs=theirs(items[::stride])))
    cosine = (results["ours"][::stride] * results["theirs"]).sum(axis=1).min()
    print_row(kind, len(items), fast, plain, f"{fast / plain:.1f}x", f"{cosine:.5f}", round(warm))


@click.command()
@data_argument
@click.option("--model", default="ViT-B-16:openai")
@click.option("--text/--no-text", default=True)
def main(data: Path, model: str, text: bool) -> None:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["CONCEPTFILTER_CACHE"] = cache
        clip = Clip(model)
        encoder = clip.encoder
        describe_machine("torch", "open_clip_torch")
        click.echo(
            f"{type(encoder.visual).__name__} on {encoder.device} in {encoder.dtype}, int8: {encoder.use_int8}\n"
        )
        network = encoder.weights.load().to(encoder.device)
        tokenizer = open_clip.get_tokenizer(encoder.weights.architecture)
        transform = open_clip.image_transform(encoder.preprocessor.size, is_train=False)

        def tokenize(concepts: list[str]) -> torch.Tensor:
            return tokenizer([f"a photo of a {concept}." for concept in concepts]).to(encoder.device)

        def preprocess(paths: list[Path]) -> torch.Tensor:
            return torch.stack([transform(Image.open(path)) for path in paths]).to(encoder.device)

        print_row("input", "count", "ours /s", "plain /s", "ratio", "least cosine", "cached /s")
        if text:
            compare_rates(
                "Tags",
                clip.embed_concepts,
                lambda concepts: embed_with_open_clip(network.encode_text, tokenize, concepts, batch=32),
                load_dictionary(data / "dictionaries/tags.csv"),
                stride=86,
            )
        compare_rates(
            "cub50",
            lambda paths: clip.embed_images(paths).embeddings,
            lambda paths: embed_with_open_clip(network.encode_image, preprocess, paths, batch=32),
            list_images(data / "cub50/manifest.csv").paths[::24],
            stride=1,
        )


if __name__ == "__main__":
    main()
