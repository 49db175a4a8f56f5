import re

import pytest
import timm
import torch
from torch.nn.utils import prune

from rdnet_mm.errors import UserError
from rdnet_mm.nn import RDNet, rdnet_channels
from rdnet_mm.nn.layers import LayerNorm2d
from rdnet_mm.weights.layouts import our_key, split_backbone
from tests.helpers import EXACT, TINY, randomise, relative_error

SIZES = {
    'tiny': ([256, 440, 744, 1040], 23_863_008),
    'small': ([264, 512, 760, 1264], 50_436_448),
    'base': ([408, 584, 1000, 1760], 87_451_096),
    'large': ([528, 840, 1528, 2000], 186_269_632),
}


def classifier_parameters(arch):
    with torch.device('meta'):
        model = RDNet(arch, gap_before_final_norm=True)
    return sum(p.numel() for p in model.parameters()) + (model.out_channels[0] + 1) * 1000


@pytest.mark.parametrize('arch', SIZES)
def test_channels_and_parameters(arch):
    assert (rdnet_channels(arch), classifier_parameters(arch)) == SIZES[arch]


def assert_equals_timm(ours, theirs):
    ours, theirs = ours.double(), randomise(theirs).double()
    ours.load_state_dict(split_backbone(theirs.state_dict())[0])
    x = torch.randn(2, 3, 45, 67, dtype=torch.float64)
    got, expected = ours(x), theirs(x)
    torch.testing.assert_close(list(got), expected, **EXACT)
    for outputs in got, expected:
        sum(out.square().mean() for out in outputs).backward()
    for name, parameter in theirs.named_parameters():
        assert relative_error(ours.get_parameter(our_key(name)).grad, parameter.grad) < 1e-9, name


@pytest.mark.parametrize('arch', SIZES)
def test_outputs_and_gradients_equal_timms(arch):
    theirs = timm.create_model(f'rdnet_{arch}', features_only=True)
    assert_equals_timm(RDNet(arch, out_indices=range(4)), theirs)


@pytest.mark.stack
def test_an_ablation_equals_timms():
    arch = dict(TINY, depths=(3, 4, 6, 3), expansion_ratio=2, transition_ratio=0.7, ese=True)
    theirs = timm.create_model(
        'rdnet_tiny',
        features_only=True,
        num_init_features=24,
        growth_rates=[12, 16, 16, 24, 24, 32],
        num_blocks_list=[3, 3, 1, 3, 3, 3],
        is_downsample_block=(None, True, False, True, False, True),
        block_type=['BlockESE'] * 6,
        bottleneck_width_ratio=2,
        transition_compression_ratio=0.7,
    )
    assert_equals_timm(RDNet(arch, out_indices=range(4)), theirs)


@pytest.mark.parametrize(
    ('change', 'millions'),
    [
        (dict(kernel_size=3), 23.5),
        (dict(kernel_size=5), 23.7),
        (dict(kernel_size=11), 24.4),
    ],
)
def test_kernel_ablations_have_about_the_papers_size(change, millions):
    assert classifier_parameters(change) / 1e6 == pytest.approx(millions, rel=0.02)


def test_the_transition_interval_sets_the_mixers_in_a_block():
    model = RDNet(dict(TINY, depths=(3, 3, 12, 3), transition_interval=6))
    assert [len(block.mixers) for block in model.blocks] == [3, 3, 6, 6, 3]


def test_drop_path_rises_over_all_mixers():
    model = RDNet(TINY, drop_path_rate=0.6)
    rates = [mixer.drop_path.rate for block in model.blocks for mixer in block.mixers]
    assert rates == pytest.approx([0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6])


@pytest.mark.parametrize(
    ('arch', 'message'),
    [
        ('huge', 'tiny, small, base, large'),
        (dict(growth=3), "no 'growth'"),
        (dict(depths=(3, 3)), 'four positive integers'),
        (dict(kernel_size=4), 'odd'),
        (dict(transition_ratio=0.01), 'no channels'),
    ],
)
def test_a_bad_arch_is_explained(arch, message):
    with pytest.raises(UserError, match=message):
        RDNet(arch)


@pytest.mark.stack
@pytest.mark.parametrize('layer_scale', [0, 0.5])
def test_autocast_gives_the_same_features_with_and_without_a_graph(layer_scale, device):
    model = RDNet(TINY, out_indices=range(4), layer_scale_init_value=layer_scale).to(device)
    x = torch.randn(2, 3, 45, 67, device=device)
    with torch.autocast(device, torch.bfloat16):
        got = model(x)
        with torch.no_grad():
            expected = model(x)
    torch.testing.assert_close(got, expected)
    sum(out.sum() for out in got).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize('layer_scale', [1e-6, 0.5])
@pytest.mark.parametrize(
    'dtype', [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.gpu)]
)
def test_half_precision_rounds_about_as_timm_does(dtype, layer_scale, device):
    if dtype == torch.float16 and device == 'cpu':
        pytest.skip('float16 is for GPUs')
    theirs = timm.create_model(
        'rdnet_tiny',
        features_only=True,
        num_init_features=32,
        growth_rates=[16, 24, 32, 32, 48],
        num_blocks_list=[3] * 5,
        is_downsample_block=(None, True, True, False, True),
        block_type=['Block'] * 2 + ['BlockESE'] * 3,
        ls_init_value=layer_scale,
    ).to(device)
    arch = dict(stem_channels=32, growth_rates=(16, 24, 32, 48), depths=(3, 3, 6, 3))
    ours = RDNet(arch, out_indices=range(4)).to(device)
    ours.load_state_dict(split_backbone(theirs.state_dict())[0])
    x = torch.randn(2, 3, 64, 96, device=device)
    names = [name for name, _ in theirs.named_parameters()]

    def results(model, x, half, key=lambda name: name):
        with torch.autocast(device, dtype, half):
            outputs = [out.to(x.dtype) for out in model(x)]
        loss = sum((out * out.detach().sin()).sum() for out in outputs)
        gradients = torch.autograd.grad(loss, [model.get_parameter(key(name)) for name in names])
        return *outputs, torch.cat([gradient.flatten() for gradient in gradients])

    got, stock = results(ours, x, True, our_key), results(theirs, x, True)
    for a, b, truth in zip(got, stock, results(theirs.double(), x.double(), False), strict=True):
        assert relative_error(a, truth) < 1.5 * relative_error(b, truth)


def test_a_hook_on_any_layer_sees_what_it_would_in_timm(device):
    theirs = randomise(timm.create_model('rdnet_tiny', features_only=True)).to(device)
    ours = RDNet('tiny', out_indices=range(4)).to(device)
    ours.load_state_dict(split_backbone(theirs.state_dict())[0])
    x = torch.randn(1, 3, 32, 32, device=device)
    mixer = r'blocks\.2\.mixers\.1\..*\.weight'
    weights = [name for name in theirs.state_dict() if re.fullmatch(mixer, our_key(name))]
    assert len(weights) == 5
    for weight in weights:  # one at a time, since any one hook must be enough
        seen = []
        for model, name in (ours, our_key(weight)), (theirs, weight):
            layer = model.get_submodule(name.removesuffix('.weight'))
            with layer.register_forward_hook(lambda _, __, out, seen=seen: seen.append(out)):
                last = model(x)[-1]
            seen.append(torch.autograd.grad(last.square().sum(), seen[-1])[0])  # as Grad-CAM does
        assert max(map(relative_error, seen[:2], seen[2:])) < 1e-2


def test_pruning_a_mixer_takes_effect_after_a_step():
    model, x = RDNet(TINY, layer_scale_init_value=1.0), torch.randn(1, 3, 32, 32)
    layer = model.blocks[0].mixers[0].expand
    prune.l1_unstructured(layer, 'weight', amount=0.5)
    with torch.no_grad():
        layer.weight_orig.mul_(2)  # only the hook brings `weight` up to date
    got = model(x)
    prune.remove(layer, 'weight')
    torch.testing.assert_close(got, model(x))


def test_only_the_chosen_outputs_are_normalised():
    model = RDNet(TINY, out_indices=range(4), out_norm=LayerNorm2d, out_norm_indices=(1, 2, 3))
    sum(out.sum() for out in model(torch.randn(1, 3, 32, 32))[1:]).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    with pytest.raises(UserError, match='must be among'):
        RDNet(TINY, out_norm=LayerNorm2d, out_norm_indices=(0,))
