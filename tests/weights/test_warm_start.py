import pytest
import timm
import torch

from rdnet_mm.errors import UserError
from rdnet_mm.nn import LCFNet
from rdnet_mm.weights.loading import load_backbone
from tests.helpers import randomise, relative_error


def assert_same_outputs(ours, theirs, count):
    x = torch.randn(1, 3, 75, 93)
    with torch.no_grad():
        for got, expected in list(zip(ours.eval()(x), theirs.eval()(x), strict=True))[:count]:
            assert relative_error(got, expected) < 1e-5


@pytest.fixture(scope='module')
def resnet(tmp_path_factory):
    model = randomise(timm.create_model('resnet50d', features_only=True, out_indices=(1, 2, 3, 4)))
    model(torch.randn(2, 3, 64, 64))  # moves the running statistics
    path = tmp_path_factory.mktemp('resnet') / 'resnet50d.pth'
    torch.save(model.state_dict(), path)
    return model, path


@pytest.mark.parametrize(
    ('arch', 'count', 'notes'),
    [
        ('small', 3, ['blocks.7–12 ← layer3', 'blocks.13–15 random']),
        ('large', 2, ['blocks.4–7 ← layer2', 'blocks.8 new, as identities', 'blocks.9–23 random']),
    ],
)
def test_the_first_outputs_equal_the_resnets(resnet, arch, count, notes):
    ours = randomise(LCFNet(arch, out_indices=range(4)))
    report = load_backbone(ours, resnet[1])
    assert_same_outputs(ours, resnet[0], count)
    assert report.startswith('ResNet-D warm start') and all(note in report for note in notes)


def test_a_trunk_that_cannot_take_it_is_refused(resnet):
    with pytest.raises(UserError, match='does not fit a custom LCFNet'):
        load_backbone(LCFNet(dict(groups=32, inner_ratio=0.5)), resnet[1])


def test_a_resnet_that_lacks_a_tensor_is_refused(resnet):
    state = resnet[0].state_dict()
    del state['layer2.1.bn2.bias']
    torch.save(state, 'w.pth')
    with pytest.raises(UserError, match=r'missing: blocks\.4\.branch\.mix\.norm\.bias'):
        load_backbone(LCFNet(), 'w.pth')


@pytest.mark.hub
def test_with_the_released_weights():
    ours = LCFNet(out_indices=range(4))
    load_backbone(ours, 'hf://timm/resnet50d.ra2_in1k')
    options = dict(pretrained=True, features_only=True, out_indices=(1, 2, 3, 4))
    assert_same_outputs(ours, timm.create_model('resnet50d.ra2_in1k', **options), 3)
