"""The models that can be benchmarked by name, with random weights."""

from __future__ import annotations

import difflib
import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from . import architectures


class ModelSpec(NamedTuple):
    """A model that is not a classifier of torchvision or timm."""

    create: Callable[[], nn.Module]
    default_batch: int
    default_size: tuple[int, int]
    #: The input's shape without its batch, for a benchmark's height and width.
    get_input_shape: Callable[[int, int], tuple[int, ...]] = lambda h, w: (3, h, w)


def _create_vae_decoder() -> nn.Module:
    vae = importlib.import_module("diffusers").AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    return vae.decoder


def _get_latent_shape(leading_sizes: tuple[int, ...], h: int, w: int) -> tuple[int, ...]:
    return *leading_sizes, -(-h // 8), -(-w // 8)


MODELS = {
    "fastconv/unet": ModelSpec(architectures.UNet, 16, (256, 256)),
    "fastconv/yolo": ModelSpec(architectures.YoloDetector, 16, (640, 640)),
    "fastconv/srresnet": ModelSpec(architectures.SRResNet, 16, (96, 96)),
    "fastconv/hifigan": ModelSpec(architectures.HiFiGAN, 16, (128, 128), lambda _, w: (80, w)),
    "fastconv/nnunet": ModelSpec(
        architectures.NnUNet, 2, (128, 128), lambda h, w: (1, min(h, w), h, w)
    ),
    "diffusers/sd_vae_decoder": ModelSpec(
        _create_vae_decoder, 1, (512, 512), functools.partial(_get_latent_shape, (4,))
    ),
    # Three latent frames make nine frames of video: one from an empty cache, and then four each.
    "diffusers/wan_decoder": ModelSpec(
        functools.partial(architectures.VideoDecoder, "AutoencoderKLWan"),
        1,
        (480, 832),
        functools.partial(_get_latent_shape, (16, 3)),
    ),
    # Five latent frames make 17: nine from an empty cache, and then eight.
    "diffusers/cogvideox_decoder": ModelSpec(
        functools.partial(architectures.VideoDecoder, "AutoencoderKLCogVideoX"),
        1,
        (480, 720),
        functools.partial(_get_latent_shape, (16, 5)),
    ),
}
_LIBRARIES = ("torchvision", "timm", "diffusers", "fastconv")


def resolve_name(name: str) -> str:
    """``library/name``. A bare name is looked up in `MODELS`, then in torchvision, then in timm."""
    prefix, _, bare = name.rpartition("/")
    if prefix and prefix not in _LIBRARIES:
        raise ValueError(f"{name}: models come from {'/, '.join(_LIBRARIES)}/, not {prefix}/")
    prefix = prefix or next(
        (key.partition("/")[0] for key in MODELS if key.endswith(f"/{bare}")), ""
    )
    libraries = (prefix,) if prefix else _LIBRARIES[:2]
    known: list[str] = []
    for library in filter(importlib.util.find_spec, libraries):
        names = _list_model_names(library)
        if bare in names or (library == "timm" and importlib.import_module(library).is_model(bare)):
            return f"{library}/{bare}"
        known += names
    if not known:
        raise ValueError(f"{name} needs {' or '.join(libraries)}: pip install {libraries[0]}")
    close = difflib.get_close_matches(bare, dict.fromkeys(known))
    hint = f"; did you mean {' or '.join(close)}?" if close else ""
    raise ValueError(f"no model to benchmark in {' or '.join(libraries)} is named {bare}{hint}")


def create_model(name: str) -> nn.Module:
    """The same weights every time. `name` is as `resolve_name` returns it."""
    library, _, bare = name.partition("/")
    module = importlib.import_module(library)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        if name in MODELS:
            return MODELS[name].create()
        return module.create_model(bare) if library == "timm" else module.models.get_model(bare)


def get_default_batch_and_size(name: str) -> tuple[int, tuple[int, int]]:
    spec = MODELS.get(name)
    return (spec.default_batch, spec.default_size) if spec else (128, (224, 224))


def get_input_shape(name: str, batch: int, size: tuple[int, int]) -> tuple[int, ...]:
    """`size` is that of the images that the model reads or, for a decoder, makes."""
    return batch, *(MODELS[name].get_input_shape(*size) if name in MODELS else (3, *size))


def _list_model_names(library: str) -> list[str]:
    if library not in _LIBRARIES[:2]:
        return [name.partition("/")[2] for name in MODELS if name.startswith(f"{library}/")]
    module = importlib.import_module(library)
    return module.list_models() if library == "timm" else module.models.list_models(module.models)
