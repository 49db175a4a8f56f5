import random

import pytest
import torch

from benchmarks.activations import saved_bytes
from rdnet_mm.ops import convs, mixer
from rdnet_mm.ops.mixer import MixerWeights, mix, mix_reference
from tests.helpers import EXACT, assert_same_function, relative_error

pytestmark = pytest.mark.stack


def weights(channels, size, **like):
    hidden, growth = 4 * channels, 8
    shapes = (
        (channels, 1, size, size),
        (channels,),
        (hidden, channels, 1, 1),
        (growth, hidden, 1, 1),
    )
    tensors = (torch.randn(s, **like) * 0.3 for shape in shapes for s in (shape, shape[:1]))
    return MixerWeights(*(tensor.requires_grad_() for tensor in tensors))


@pytest.mark.parametrize('seed', range(32))
def test_equals_the_reference_on_random_shapes(seed, device, monkeypatch):
    rng, like = random.Random(seed), dict(dtype=torch.float64, device=device)
    monkeypatch.setattr(mixer, 'CPU_TILE', rng.choice([50, 700, 2**21]))
    monkeypatch.setattr(mixer, 'STORE_FROM_CHANNELS', 1000 * (seed % 2))
    monkeypatch.setattr(convs, 'CONV_IS_FASTER', seed % 4 > 1)
    shape = rng.randint(1, 3), rng.randint(2, 9), rng.randint(1, 12), rng.randint(1, 12)
    layout = rng.choice([torch.contiguous_format, torch.channels_last])
    x = torch.randn(shape, **like).contiguous(memory_format=layout).requires_grad_()
    args = x, weights(shape[1], rng.choice([1, 3, 5, 7]), **like), rng.randint(1, 3), 1e-6
    assert_same_function(lambda: mix(*args), lambda: mix_reference(*args), [x, *args[1]], **EXACT)
    monkeypatch.setattr(mixer, 'INFERENCE_ROWS', 7)
    with torch.no_grad():
        torch.testing.assert_close(mix(*args), mix_reference(*args), **EXACT)


@pytest.mark.parametrize('by_conv', [False, True])
def test_gradients_have_the_strides_that_ddp_expects(by_conv, monkeypatch):
    monkeypatch.setattr(convs, 'CONV_IS_FASTER', by_conv)
    x, w = torch.randn(2, 9, 11, 16).permute(0, 3, 1, 2), weights(16, 7)
    gradients = torch.autograd.grad(mix(x, w, 1, 1e-6).sum(), w)
    assert [g.stride() for g in gradients] == [tensor.stride() for tensor in w]


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16, torch.float16])
def test_rounds_no_worse_than_the_reference(dtype, device):
    if dtype == torch.float16 and device == 'cpu':
        pytest.skip('float16 is for GPUs')
    x, w = (
        torch.randn(2, 32, 13, 9, device=device, requires_grad=True),
        weights(32, 7, device=device),
    )

    def results(function, x, w):
        with torch.autocast(
            device, torch.bfloat16 if dtype == torch.float32 else dtype, dtype != torch.float32
        ):
            out = function(x, w, 1, 1e-6)
        return out, *torch.autograd.grad(out.double().square().mean(), [x, *w])

    exact = results(mix_reference, x.double(), MixerWeights(*(t.double() for t in w)))
    ours, plain = results(mix, x, w), results(mix_reference, x, w)
    assert ours[0].dtype == dtype
    for got, usual, true in zip(ours, plain, exact, strict=True):
        assert relative_error(got, true) < 2 * relative_error(usual, true) + torch.finfo(dtype).eps


def test_a_large_map_keeps_only_its_input():
    x, w = torch.randn(1, 16, 64, 64, requires_grad=True), weights(16, 7)
    owner = torch.nn.ParameterList(map(torch.nn.Parameter, w))
    assert saved_bytes(lambda: mix(x, w, 1, 1e-6), owner) == x.numel() * 4
    assert saved_bytes(lambda: mix_reference(x, w, 1, 1e-6), owner) >= 11 * x.numel() * 4
