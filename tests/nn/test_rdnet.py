import pytest
import timm
import torch

from rdnet_mm.errors import UserError
from rdnet_mm.nn import RDNet, rdnet_channels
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
