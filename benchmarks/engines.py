"""The image towers of the default preset in other inference engines and at smaller inputs, without decoding."""

import copy
import os
import tempfile
from collections.abc import Callable, Iterator
from importlib.util import find_spec

import click
import torch
from timing import data_argument, describe_machine, measure_seconds, print_row

from conceptfilter import list_images
from conceptfilter.encoders import ImageEmbedder, create_image_encoder
from conceptfilter.images import create_unaugmented_views, render_views
from gcd_trainer.presets import PRESETS

BATCH_SIZE = 4


def prepare_engines(name: str, paths: list, compiles: bool) -> Iterator[tuple[str, Callable, torch.Tensor]]:
    """Yield each engine's name, its function from pixels to embeddings, and its pixels. The first is the baseline."""

    def load_encoder(name: str) -> tuple:
        embedder = ImageEmbedder(encoder := create_image_encoder(name, device="cpu"))
        squares = dict(render_views(create_unaugmented_views(paths), encoder.preprocessor, {})).values()
        return encoder, embedder.to_pixels(list(squares)).contiguous()

    encoder, pixels = load_encoder(name)
    tower = getattr(network := encoder.weights.load(), "visual", network)
    yield "float32", tower, pixels
    yield "ours", encoder.encode_pixels, pixels.to(encoder.dtype)
    smaller, smaller_pixels = load_encoder(f"{name}@{168 if 'patch14' in name else 160}px")
    yield f"ours at {smaller.preprocessor.size} pixels", smaller.encode_pixels, smaller_pixels.to(encoder.dtype)
    yield (
        "torch's dynamic int8",
        torch.ao.quantization.quantize_dynamic(copy.deepcopy(tower), {torch.nn.Linear}),
        pixels,
    )
    if compiles:
        yield "torch.compile", torch.compile(tower), pixels
    if find_spec("openvino"):
        import openvino

        converted = openvino.convert_model(torch.export.export(tower, (pixels[:BATCH_SIZE],)))
        compiled = openvino.Core().compile_model(converted, "CPU")
        yield "OpenVINO", lambda batch: torch.from_numpy(compiled(batch.numpy())[0]), pixels


@torch.no_grad()
def compare_engines(name: str, paths: list, compiles: bool) -> None:
    rates, outputs = [], []
    for engine, encode, pixels in prepare_engines(name, paths, compiles):
        encode(pixels[:BATCH_SIZE])
        batches = map(encode, pixels.split(BATCH_SIZE))
        rates.append(len(paths) / measure_seconds(lambda batches=batches: outputs.append(torch.cat(list(batches)))))
        cosine = torch.cosine_similarity(outputs[0], outputs[-1]).mean()
        print_row(name, engine, rates[-1], f"{rates[-1] / rates[0]:.1f}x", f"{cosine:.4f}")


@click.command()
@data_argument
@click.option("--model", "names", multiple=True, default=(PRESETS["default"].teacher, *PRESETS["default"].encoders))
@click.option("--compile", "compiles", is_flag=True, help="Also try torch.compile, which needs a C++ compiler.")
def main(data, names: list[str], compiles: bool) -> None:
    """OpenVINO is measured if it is installed."""
    describe_machine("torch", "timm")
    print_row("model", "engine", "images /s", "ratio", "mean cosine")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["CONCEPTFILTER_CACHE"] = cache
        for name in names:
            compare_engines(name, list_images(data / "cub50/manifest.csv").paths[::95], compiles)


if __name__ == "__main__":
    main()
