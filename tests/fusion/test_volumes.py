"""The fusion rules on 5-D tensors, and small video decoders and a 3-D U-Net against eager."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from fusion_helpers import Net, capture_report_entries, format_entries, fuse_and_check, make_input
from parity import expect_kernels, make_normals
from test_data_movement import assert_step_matches_eager
from torch import nn

from fastconv.bench.architectures import NnUNet, VideoDecoder

pytestmark = pytest.mark.usefixtures("reset_compiler")
SHAPE = (2, 4, 3, 4, 3)


def make_net(function):
    return Net(
        function,
        conv=nn.Conv3d(4, 4, (3, 2, 1)),
        mix=nn.Conv3d(4, 4, 1),
        batch=nn.BatchNorm3d(4),
        group=nn.GroupNorm(2, 4),
        instance=nn.InstanceNorm3d(4, affine=True),
    )


def run_norms(m, x):
    y = F.relu(m.batch(m.mix(x)) + x)
    return F.leaky_relu(m.instance(m.mix(F.silu(m.group(m.mix(y))))))


def run_causal(m, x):
    return m.conv(F.pad(m.mix(x), (0, 0, 0, 1, 2, 0)))


def run_cached(m, x):
    y = F.silu(m.group(m.mix(x)))
    return m.conv(torch.cat([x[:, :, :2], y], 2)) + y[:, :, -1:, 1:].clone()


def run_first_frame_repeated(m, x):
    y = m.mix(x)
    return m.conv(torch.cat([y[:, :, :1]] * 2 + [y], 2))


def run_ltx_block(m, x):
    y = m.mix(F.pad(m.mix(x), (0,) * 6, mode="replicate")).movedim(1, -1)
    y = (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 0.5)).movedim(-1, 1)
    return m.conv(torch.cat([y[:, :, :1].repeat(1, 1, 2, 1, 1), F.pad(y, (0, 0))], 2))


def run_replicated(m, x):
    y = F.silu(m.group(m.mix(x)))
    return m.conv(F.pad(y, (1, 0, 1, 1, 2, 0), mode="replicate"))


def run_upsampled(m, x):
    return m.conv(F.interpolate(m.mix(x), scale_factor=(2, 3, 1)))


def run_pooled_skip(m, x):
    skip = F.relu(m.batch(m.mix(x)))
    low = m.mix(F.max_pool3d(skip, (3, 2, 1)))
    y = F.interpolate(low, scale_factor=(3, 2, 1), mode="trilinear")
    return F.avg_pool3d(m.mix(skip) * y, 2)


def run_excitation(m, x):
    y = F.silu(m.mix(x))
    return y * F.adaptive_avg_pool3d(y, 1).sigmoid()


def run_modulated(m, x):
    y = m.mix(x)
    return F.silu(m.group(y) * m.mix(x) + x)


RULES = {
    run_modulated: "conv3d+statistics, conv3d+group_norm+mul+add+silu",
    run_norms: "conv3d+batch_norm+add+relu, conv3d+statistics, "
    "group_norm+silu+conv3d+statistics, instance_norm+leaky_relu",
    run_causal: "conv3d, pad+conv3d",
    run_cached: "conv3d+statistics, group_norm+silu+cat, (clone), conv3d+add",
    run_first_frame_repeated: "conv3d+cat, conv3d",
    run_ltx_block: "conv3d, pad+conv3d, pow+mean+add+rsqrt+mul+cat, conv3d",
    run_replicated: "conv3d+statistics, group_norm+silu+pad, conv3d",
    run_upsampled: "conv3d, interpolate+conv3d",
    run_pooled_skip: "conv3d+batch_norm+relu, max_pool3d, conv3d, interpolate, conv3d+mul, "
    "avg_pool3d",
    run_excitation: "conv3d+silu+mean, sigmoid+mul",
}


@pytest.mark.parametrize("function", RULES)
def test_inference_rules(device, function):
    model, x = make_net(function).to(device), make_input(*SHAPE).to(device)
    with expect_kernels("fprop"):
        assert fuse_and_check(model, x) == RULES[function]


@pytest.mark.slow
@pytest.mark.usefixtures("skip_codegen")
@pytest.mark.parametrize("function", RULES)
def test_training_rules(device, function):
    model = make_net(function)
    del model.a, model.b, model.bn
    with capture_report_entries() as entries:
        assert_step_matches_eager(model, device, [SHAPE])
    left = [entry.operators[0] for entry in entries if not entry.fused]
    assert not any(re.search("norm|mean|pad|pool|interpolate", name) for name in left), left


@pytest.mark.usefixtures("skip_codegen")
@pytest.mark.parametrize(("rank", "groups"), [(1, 1), (1, 4), (2, 1), (2, 4)])
def test_causal_padding_in_fewer_dimensions(device, rank, groups):
    conv = (nn.Conv1d, nn.Conv2d)[rank - 1](4, 4, 3, dilation=2, groups=groups)
    model = Net(lambda m, x: m.conv(F.pad(x.sin(), (4, 0, 3, 1)[: 2 * rank])), conv=conv)
    del model.a, model.b, model.bn
    with capture_report_entries() as entries:
        assert_step_matches_eager(model, device, [(2, 4, 5, 6)[: 2 + rank]])
    assert format_entries(entries).endswith(f"pad+conv{rank}d")


@pytest.mark.usefixtures("skip_codegen")
def test_a_3d_unet_trains_as_in_eager(device):
    torch.manual_seed(0)
    with capture_report_entries() as entries:
        assert_step_matches_eager(NnUNet((2, 4)), device, [(1, 1, 4, 4, 2)])
    assert {entry.operators for entry in entries if not entry.fused} <= {("cat",)}


@pytest.mark.usefixtures("skip_codegen")
def test_a_slope_and_an_instance_norm_share_their_gradients_reduction(device):
    model = make_net(lambda m, x: m.conv(m.prelu(m.instance(m.mix(x)))))
    model.prelu = nn.PReLU()
    del model.a, model.b, model.bn
    names = assert_step_matches_eager(model, device, [SHAPE])
    assert names.count("pointwise") == 1, names  # It is the forward pass of both.


def decode_compiled(vae, latent):
    """The report's entries, once the compiled decoder has given eager's video."""
    ours = copy.deepcopy(vae)
    ours.decoder.compile(backend="fastconv")
    with torch.no_grad(), expect_kernels("fprop"), capture_report_entries() as entries:
        actual = ours.decode(latent).sample
    with torch.no_grad():
        torch.testing.assert_close(actual, vae.decode(latent).sample, rtol=1e-9, atol=1e-9)
    assert not [e for e in entries if not e.fused and "conv" in e.operators[0]]
    return entries


@pytest.mark.slow
@pytest.mark.usefixtures("skip_codegen")
def test_wan_decodes_through_its_frame_cache(device):
    """The three calls of the decoder find no cached frame, then one, and then two."""
    pytest.importorskip("diffusers")
    torch.manual_seed(0)
    config = {"dim_mult": [1, 2], "num_res_blocks": 0, "temperal_downsample": [True]}
    vae = VideoDecoder("AutoencoderKLWan", base_dim=4, z_dim=2, **config).vae
    vae.to(device, torch.float64).eval()
    entries = decode_compiled(vae, *make_normals(device, (1, 2, 3, 3, 2)))
    assert not [e for e in entries if not e.fused and e.operators[0] == "pad"]
    assert any(e.fused and {"normalize", "silu", "cat"} <= {*e.operators} for e in entries)


@pytest.mark.slow
@pytest.mark.usefixtures("skip_codegen")
def test_cogvideox_decodes_through_its_frame_cache(device):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKLCogVideoX(
        down_block_types=("CogVideoXDownBlock3D",) * 2,
        up_block_types=("CogVideoXUpBlock3D",) * 2,
        block_out_channels=(4, 4),
        latent_channels=2,
        layers_per_block=0,
        norm_num_groups=2,
        temporal_compression_ratio=2,
    )
    vae.decoder.mid_block.resnets = vae.decoder.mid_block.resnets[:0]
    vae.to(device, torch.float64).eval()
    entries = decode_compiled(vae, *make_normals(device, (1, 2, 5, 2, 2)))
    activations = {entry.operators for entry in entries if "silu" in entry.operators}
    assert activations == {("group_norm", "conv3d", "mul", "add", "silu", "cat")}
