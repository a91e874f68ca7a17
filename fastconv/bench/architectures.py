"""Benchmark models of families that torchvision and timm lack, in their papers' usual sizes."""

from __future__ import annotations

import importlib
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm


def _make_conv_block(
    inputs: int, outputs: int, size: int = 1, stride: int = 1, activation: type[nn.Module] = nn.SiLU
) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class UNet(nn.Module):
    """A U-Net with batch norms, max-pooling and bilinear upsampling."""

    def __init__(
        self, widths: tuple[int, ...] = (64, 128, 256, 512, 512), classes: int = 2
    ) -> None:
        super().__init__()

        def make_stage(inputs: int, outputs: int) -> nn.Module:
            pairs = (inputs, outputs), (outputs, outputs)
            return nn.Sequential(*(_make_conv_block(*pair, 3, 1, nn.ReLU) for pair in pairs))

        self.down = nn.ModuleList(itertools.starmap(make_stage, itertools.pairwise((3, *widths))))
        self.up = nn.ModuleList(make_stage(a + b, b) for a, b in itertools.pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for stage in self.down:
            x = stage(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for stage, skip in zip(self.up, skips[-2::-1], strict=True):
            x = F.interpolate(x, skip.shape[2:], mode="bilinear")
            x = stage(torch.cat([skip, x], 1))
        return self.head(x)


class _SplitBlock(nn.Module):
    """YOLOv8's C2f: half of the channels go through bottlenecks, and every result is kept."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, residual: bool = False) -> None:
        super().__init__()
        width, container = outputs // 2, _Residual if residual else nn.Sequential
        self.split = _make_conv_block(inputs, outputs)
        self.bottlenecks = nn.ModuleList(
            container(*(_make_conv_block(width, width, 3) for _ in range(2))) for _ in range(depth)
        )
        self.merge = _make_conv_block((2 + depth) * width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        pieces = list(self.split(x).chunk(2, 1))
        for bottleneck in self.bottlenecks:
            pieces.append(bottleneck(pieces[-1]))
        return self.merge(torch.cat(pieces, 1))


class _PoolingPyramid(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.reduce = _make_conv_block(width, width // 2)
        self.merge = _make_conv_block(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        pieces = [self.reduce(x)]
        for _ in range(3):
            pieces.append(F.max_pool2d(pieces[-1], 5, 1, 2))
        return self.merge(torch.cat(pieces, 1))


class YoloDetector(nn.Module):
    """The layers of YOLOv8-s. It returns the heads' raw outputs, as (batch, channels, anchors)."""

    def __init__(self, width: int = 32, classes: int = 80) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(5)]
        self.stem = _make_conv_block(3, width, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_make_conv_block(a, b, 3, 2), _SplitBlock(b, b, depth, residual=True))
            for (a, b), depth in zip(itertools.pairwise(widths), (1, 2, 2, 1), strict=True)
        )
        self.pyramid = _PoolingPyramid(widths[-1])
        pairs = list(itertools.pairwise(widths[2:]))
        self.top_down = nn.ModuleList(_SplitBlock(a + b, a) for a, b in pairs[::-1])
        self.downsample = nn.ModuleList(_make_conv_block(a, a, 3, 2) for a, _ in pairs)
        self.bottom_up = nn.ModuleList(_SplitBlock(a + b, b) for a, b in pairs)

        def make_head(inputs: int, hidden: int, outputs: int) -> nn.Module:
            blocks = _make_conv_block(inputs, hidden, 3), _make_conv_block(hidden, hidden, 3)
            return nn.Sequential(*blocks, nn.Conv2d(hidden, outputs, 1))

        self.boxes = nn.ModuleList(make_head(inputs, 64, 64) for inputs in widths[2:])
        self.scores = nn.ModuleList(make_head(inputs, widths[2], classes) for inputs in widths[2:])

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.stem(x)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        levels = [*levels[2:-1], self.pyramid(levels[-1])]
        for index, block in zip((1, 0), self.top_down, strict=True):
            upsampled = F.interpolate(levels[index + 1], scale_factor=2)
            levels[index] = block(torch.cat([upsampled, levels[index]], 1))
        for index, block in enumerate(self.bottom_up):
            downsampled = self.downsample[index](levels[index])
            levels[index + 1] = block(torch.cat([downsampled, levels[index + 1]], 1))
        heads = zip(levels, self.boxes, self.scores, strict=True)
        return torch.cat(
            [torch.cat([box(y), score(y)], 1).flatten(2) for y, box, score in heads], 2
        )


class SRResNet(nn.Sequential):
    """SRGAN's generator, which enlarges by 4."""

    def __init__(self, width: int = 64, depth: int = 16) -> None:
        def make_block() -> nn.Module:
            activations = nn.PReLU, nn.Identity
            return _Residual(*(_make_conv_block(width, width, 3, 1, each) for each in activations))

        def make_upsampler() -> nn.Module:
            conv = nn.Conv2d(width, 4 * width, 3, padding=1)
            return nn.Sequential(conv, nn.PixelShuffle(2), nn.PReLU())

        last = _make_conv_block(width, width, 3, 1, nn.Identity)
        super().__init__(
            nn.Conv2d(3, width, 9, padding=4),
            nn.PReLU(),
            _Residual(*(make_block() for _ in range(depth)), last),
            make_upsampler(),
            make_upsampler(),
            nn.Conv2d(width, 3, 9, padding=4),
        )


class HiFiGAN(nn.Module):
    """The generator V1, which makes 256 samples from each frame of 80 mel bands."""

    def __init__(self, width: int = 512, factors: tuple[int, ...] = (8, 8, 2, 2)) -> None:
        super().__init__()

        def make_conv(inputs: int, outputs: int, size: int, dilation: int = 1) -> nn.Module:
            return weight_norm(nn.Conv1d(inputs, outputs, size, 1, size // 2 * dilation, dilation))

        def make_unit(width: int, size: int, dilation: int) -> nn.Module:
            first, second = make_conv(width, width, size, dilation), make_conv(width, width, size)
            return _Residual(nn.LeakyReLU(0.1), first, nn.LeakyReLU(0.1), second)

        self.stem = make_conv(80, width, 7)
        self.upsamplers, self.stages = nn.ModuleList(), nn.ModuleList()
        for factor in factors:
            width //= 2
            upsampler = nn.ConvTranspose1d(2 * width, width, 2 * factor, factor, factor // 2)
            self.upsamplers.append(weight_norm(upsampler))
            blocks = ([make_unit(width, size, d) for d in (1, 3, 5)] for size in (3, 7, 11))
            self.stages.append(nn.ModuleList(nn.Sequential(*units) for units in blocks))
        self.head = make_conv(width, 1, 7)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for upsampler, stage in zip(self.upsamplers, self.stages, strict=True):
            x = upsampler(F.leaky_relu(x, 0.1))
            first, second, third = (block(x) for block in stage.children())
            x = (first + second + third) / 3
        return torch.tanh(self.head(F.leaky_relu(x)))


class NnUNet(nn.Module):
    """nnU-Net's 3-D network: instance norms, strided convolutions down and transposed ones up."""

    def __init__(
        self, widths: tuple[int, ...] = (32, 64, 128, 256, 320, 320), classes: int = 3
    ) -> None:
        super().__init__()

        def make_stage(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            layers: list[nn.Module] = []
            for conv in (
                nn.Conv3d(inputs, outputs, 3, stride, 1),
                nn.Conv3d(outputs, outputs, 3, 1, 1),
            ):
                layers += conv, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU(inplace=True)
            return nn.Sequential(*layers)

        pairs = list(itertools.pairwise(widths))
        self.down = nn.ModuleList([make_stage(1, widths[0]), *(make_stage(*p, 2) for p in pairs)])
        self.upsample = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in pairs[::-1])
        self.up = nn.ModuleList(make_stage(2 * a, a) for a, _ in pairs[::-1])
        self.head = nn.Conv3d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.down:
            skips.append(x := stage(x))
        for upsample, stage, skip in zip(self.upsample, self.up, skips[-2::-1], strict=True):
            x = stage(torch.cat([upsample(x), skip], 1))
        return self.head(x)


class VideoDecoder(nn.Module):
    """``decode`` of an autoencoder of diffusers, which takes a few frames at a time, and caches."""

    def __init__(self, class_name: str, **config: Any) -> None:
        super().__init__()
        self.vae = getattr(importlib.import_module("diffusers"), class_name)(**config)
        self.vae.encoder = self.vae.quant_conv = None

    def forward(self, latent: Tensor) -> Tensor:
        return self.vae.decode(latent).sample
