import pytest
import torch
import torch.nn.functional as F

from rdnet_mm.analysis.cost import macs
from rdnet_mm.errors import UserError
from rdnet_mm.nn import LCFNeck, LCFNet, LCFResNetCIFAR, SubNetworks
from tests.helpers import EXACT, assert_same_function, randomise


def count(module):
    return sum(p.numel() for p in module.parameters())


def gmacs(trunk, neck, head, size):
    return macs(lambda: head(neck(trunk(torch.empty(2, 3, size, size)))[0])) / 2e9


@pytest.mark.parametrize(
    ('arch', 'subnets', 'size', 'parameters', 'papers_gmacs'),
    [
        ('small', 3, 224, (13_135_000, 9_013_664, 2_271_592), 5.60),
        ('medium', 5, 256, (13_135_000, 9_013_664, 2_271_592), 7.35),
        ('large', 5, 288, (27_704_794, 12_487_598, 2_280_808), 15.32),
    ],
)
def test_imagenet_sizes(arch, subnets, size, parameters, papers_gmacs):
    with torch.device('meta'):
        trunk = LCFNet(arch, out_indices=range(4))
        neck = LCFNeck(trunk.out_channels)
        head = SubNetworks(neck.out_channels, 1000, subnets)
        assert (count(trunk), count(neck), count(head) / subnets) == parameters
        assert gmacs(trunk, neck, head, size) == pytest.approx(papers_gmacs, rel=0.02)


@pytest.mark.parametrize(
    ('groups', 'width', 'attention', 'bilinear', 'shuffle', 'papers_gmacs', 'papers_millions'),
    [
        (1, 32, False, False, False, 0.26, 2.55),
        (1, 32, True, False, False, 0.26, 2.55),
        (1, 32, True, True, False, 0.26, 2.56),
        (1, 64, True, True, False, 0.35, 3.98),
        (2, 64, True, True, False, 0.26, 2.60),
        (2, 128, True, True, False, 0.35, 4.10),  # 4,104,304; the paper prints 4.11
        (4, 128, True, True, False, 0.26, 2.73),
        (8, 128, True, True, False, 0.22, 2.04),
        (8, 128, True, True, True, 0.22, 2.04),  # the last row adds only the loss
    ],
)
def test_table_1(groups, width, attention, bilinear, shuffle, papers_gmacs, papers_millions):
    with torch.device('meta'):
        trunk = LCFResNetCIFAR(110)
        neck = LCFNeck(trunk.out_channels, size_index=-1, depth=0)
        head = SubNetworks(5376, 100, 8, width, groups, shuffle, attention, bilinear, width, width)
        assert round((count(trunk) + count(head)) / 1e6, 2) == papers_millions
        assert gmacs(trunk, neck, head, 32) == pytest.approx(papers_gmacs, abs=0.005, rel=0.02)


def test_without_se_and_resnet_d_the_trunk_is_a_resnet_50():
    with torch.device('meta'):
        trunk = LCFNet(dict(widths=(256, 512, 1024, 2048), se=False, resnet_d=False))
    assert count(trunk) == 23_508_032


def one_at_a_time(head, x):
    """The plain reference: each sub-network by itself, from its slice of the parameters."""

    def part(tensor, i):
        return tensor.chunk(head.count)[i]

    def batch_norm(x, weight, bias):
        return F.batch_norm(x, None, None, weight, bias, training=True)

    def subnet(x, i):
        def own(tensor):
            return torch.cat([part(group, i) for group in tensor.chunk(head.groups)])

        if head.shuffle:
            per_group = x.shape[1] // head.groups
            x = x[:, [g * per_group + c for c in range(per_group) for g in range(head.groups)]]
        x = F.conv2d(x, own(head.reduce.conv.weight), groups=head.groups)
        x = batch_norm(x, own(head.reduce.norm.weight), own(head.reduce.norm.bias)).relu()
        if head.attention is not None:
            down, up = (part(head.attention[k].weight, i) for k in (0, 2))
            pooled = x.mean((2, 3)), x.amax((2, 3))
            x = x * sum((p @ down.T).relu() @ up.T for p in pooled).sigmoid()[..., None, None]
        if head.embed is None:
            x = x.mean((2, 3))
        else:
            rows, columns = torch.triu_indices(x.shape[1], x.shape[1])
            x = F.normalize(torch.einsum('bchw,bdhw->bcd', x, x)[:, rows, columns])
            weight, groups = part(head.embed.weight, i), head.embed.count // head.count
            x = F.pad(x, (0, -x.shape[1] % groups))
            x = F.conv1d(x[..., None], weight[..., None], groups=groups)[..., 0]
            x = batch_norm(x, part(head.embed_norm.weight, i), part(head.embed_norm.bias, i))
        return F.linear(x, part(head.fc.weight, i), part(head.fc.bias, i))

    return torch.stack([subnet(x, i) for i in range(head.count)], dim=1)


@pytest.mark.stack
@pytest.mark.parametrize(
    'options',
    [{}, dict(shuffle=False), dict(attention=False), dict(bilinear=False), dict(num_subnets=1)],
)
def test_the_batched_subnets_equal_a_loop(options, device):
    head = SubNetworks(24, 7, width=20, embed_channels=16, embed_groups=8, **options)
    head = randomise(head).double().to(device)
    x = torch.randn(5, 24, 3, 4, dtype=torch.float64, device=device, requires_grad=True)
    inputs = [x, *head.parameters()]
    assert_same_function(lambda: head(x), lambda: one_at_a_time(head, x), inputs, **EXACT)


def test_bilinear_pooling_is_done_in_float32():
    head = SubNetworks(8, 3, width=8, embed_channels=16)
    x = torch.full((2, 3, 8, 400), 100.0, dtype=torch.float16)
    with torch.autocast('cpu', torch.bfloat16):
        pooled = head._bilinear_pool(x)
    torch.testing.assert_close(pooled, torch.full((2, 3, 36), 1 / 6))


@pytest.mark.parametrize('options', [dict(width=30), dict(groups=5), dict(embed_groups=3)])
def test_groups_must_divide_the_widths(options):
    with pytest.raises(UserError, match='must divide'):
        SubNetworks(64, 10, **options)


def test_the_neck_pools_down_and_interpolates_up():
    maps = [torch.randn(1, 2, size, size) for size in (8, 4, 2)]
    expected = [F.avg_pool2d(maps[0], 2), maps[1], F.interpolate(maps[2], 4, mode='bilinear')]
    torch.testing.assert_close(LCFNeck([2, 2, 2], depth=0)(maps)[0], torch.cat(expected, 1))
    with pytest.raises(UserError, match=r'the backbone gives \[2\]'):
        LCFNeck([2, 2, 2])(maps[:1])
