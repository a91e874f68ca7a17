"""Small instances of real models. Each function gives a model, a call of it, and a tiny input."""

import torch
import torchvision
from torch import nn
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.efficientnet import MBConv, MBConvConfig
from torchvision.models.mobilenetv2 import InvertedResidual
from torchvision.models.resnet import Bottleneck
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d


def call_forward(model, x):
    return model(x)


def make_blocks():
    """A stem, then a block each of ResNet, MobileNetV2 and EfficientNet."""
    shortcut = nn.Sequential(nn.Conv2d(8, 16, 1, 2, bias=False), nn.BatchNorm2d(16))
    model = nn.Sequential(
        Conv2dNormActivation(3, 8, 3),
        Bottleneck(8, 4, 2, shortcut),
        InvertedResidual(16, 16, 1, 2),
        MBConv(MBConvConfig(2, 3, 1, 16, 16, 1), 0.1, nn.BatchNorm2d),
    )
    return model, call_forward, (2, 3, 8, 6)


def make_timm_resnet():
    import timm

    options = {"layers": (1, 1, 1, 1), "channels": (8, 8, 16, 16), "stem_width": 4}
    model = timm.create_model("seresnet18", stem_type="deep", num_classes=4, **options)
    return model, call_forward, (1, 3, 40, 40)


def _make_resnet_config(**options):
    from transformers import ResNetConfig

    return ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2], **options)


def make_hf_resnet():
    from transformers import ResNetForImageClassification

    return ResNetForImageClassification(_make_resnet_config()), call_forward, (2, 3, 16, 16)


def make_detr():
    from transformers import DetrConfig, DetrForObjectDetection

    sizes = {"d_model": 8, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "num_queries": 3}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    backbone = _make_resnet_config(out_features=["stage2"])
    config = DetrConfig(backbone_config=backbone, encoder_layers=1, decoder_layers=1, **sizes)
    return DetrForObjectDetection(config), call_forward, (2, 3, 16, 16)


def make_convnext():
    from transformers import ConvNextConfig, ConvNextModel

    config = ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])
    return ConvNextModel(config), call_forward, (2, 3, 16, 16)


def make_vae():
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[4, 8],
        norm_num_groups=2,
    )
    return model, lambda m, x: m.decode(m.encode(x).latent_dist.mean), (1, 3, 16, 16)


def make_diffusion_unet():
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        down_block_types=["DownBlock2D"] * 2,
        up_block_types=["UpBlock2D"] * 2,
        block_out_channels=[4, 8],
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    return model, lambda m, x: m(x, x[:, 0, 0, 0], x[:, 0, :3, :8]), (2, 4, 8, 8)


class Yolo(nn.Module):
    """YOLOv8's C2f and SPPF blocks, and a step of its neck."""

    def __init__(self):
        super().__init__()

        def conv(inputs, outputs, size=1, stride=1):
            return Conv2dNormActivation(inputs, outputs, size, stride, activation_layer=nn.SiLU)

        self.split, self.join, self.down = conv(3, 16), conv(32, 8), conv(8, 8, 3, 2)
        self.inner = nn.ModuleList(nn.Sequential(conv(8, 8, 3), conv(8, 8, 3)) for _ in range(2))
        self.pool, self.pooled, self.neck = nn.MaxPool2d(5, 1, 2), conv(32, 8), conv(16, 8)

    def forward(self, x):
        pieces = list(self.split(x).chunk(2, 1))
        pieces.extend(pieces[-1] + inner(pieces[-1]) for inner in self.inner)
        top = self.join(torch.cat(pieces, 1))
        pieces = [self.down(top)]
        pieces.extend(self.pool(pieces[-1]) for _ in range(3))
        up = nn.functional.interpolate(self.pooled(torch.cat(pieces, 1)), scale_factor=2)
        return self.neck(torch.cat([up, top], 1))


def make_yolo():
    return Yolo(), call_forward, (2, 3, 8, 6)


def make_retinanet():
    def bottleneck(inputs, width):
        shortcut = nn.Sequential(nn.Conv2d(inputs, 4 * width, 1, 2), FrozenBatchNorm2d(4 * width))
        return Bottleneck(inputs, width, 2, shortcut, norm_layer=FrozenBatchNorm2d)

    detection = torchvision.models.detection
    body = nn.Sequential(bottleneck(3, 2), bottleneck(8, 4))
    backbone = BackboneWithFPN(body, {"0": "0", "1": "1"}, [8, 16], 8)
    anchors = detection.anchor_utils.AnchorGenerator(((4,), (8,), (16,)), ((1.0,),) * 3)
    options = {"score_thresh": 0.0, "topk_candidates": 4, "size_divisible": 8}
    model = detection.RetinaNet(backbone, 2, 16, 16, anchor_generator=anchors, **options)
    return model, lambda m, x: m(list(x)), (1, 3, 16, 16)
