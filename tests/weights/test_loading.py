from copy import deepcopy

import pytest
import timm
import torch
from safetensors.torch import save_file

from rdnet_mm.errors import UserError
from rdnet_mm.nn import RDNet
from rdnet_mm.weights.loading import load_backbone
from tests.helpers import TINY
from tests.weights.foreign import LAYOUTS, in_layout, timm_rdnet

pytestmark = pytest.mark.stack


@pytest.fixture
def theirs():
    model = timm_rdnet()
    torch.save(model.state_dict(), 'timm.pth')
    return model


@pytest.mark.parametrize('layout', LAYOUTS)
@pytest.mark.parametrize('container', ['safetensors', 'bare', 'state_dict', 'model', 'old format'])
def test_every_layout_gives_timms_features(theirs, layout, container):
    state, path = in_layout(theirs.state_dict(), layout), 'w.pth'
    if container == 'safetensors':
        save_file(state, path := 'w.safetensors')
    elif container == 'old format':
        torch.save(state, path, _use_new_zipfile_serialization=False)
    else:
        torch.save(state if container == 'bare' else {container: state, 'epoch': 3}, path)
    ours, x = RDNet(TINY).eval(), torch.randn(1, 3, 64, 64)
    load_backbone(ours, path)
    torch.testing.assert_close(ours(x)[0], theirs.forward_features(x), rtol=1e-4, atol=1e-5)


def test_the_report_names_each_expected_difference(theirs):
    ours = RDNet(TINY, out_indices=(1, 2), out_norm=lambda c: torch.nn.GroupNorm(1, c))
    report = load_backbone(ours, 'timm.pth')
    assert report.startswith('Loaded ') and '\n' not in report
    for note in 'initialised: out_norms.1, out_norms.2', 'last output: blocks.3', 'backbone: head':
        assert note in report


def test_a_classifiers_norm_never_becomes_a_detectors(theirs):
    ours = RDNet(TINY, out_norm=lambda c: torch.nn.GroupNorm(1, c))
    load_backbone(ours, 'timm.pth')
    assert (ours.out_norms['3'].weight == 1).all()


def test_another_size_is_identified():
    torch.save(timm.create_model('rdnet_small').state_dict(), 'w.pth')
    with pytest.raises(UserError, match='these are RDNet-S weights; the config builds RDNet-T'):
        load_backbone(RDNet('tiny'), 'w.pth')


@pytest.mark.parametrize(
    ('damage', 'message'),
    [
        (lambda s: s.pop('dense_stages.2.1.bias'), 'missing: blocks.2.transition.conv.bias'),
        (lambda s: s.update({'stem.1.bias': torch.ones(3)}), 'misshapen: stem.norm.bias'),
        (lambda s: s.update({'dense_stages.4.0.bias': torch.ones(3)}), 'unused: blocks.4'),
        (lambda s: s.update({'stem.extra': torch.ones(3)}), 'unused: stem.extra'),
        (lambda s: s.clear(), 'no backbone weights'),
    ],
)
def test_a_misfit_raises_and_changes_nothing(theirs, damage, message):
    state, ours = theirs.state_dict(), RDNet(TINY)
    before = deepcopy(ours.state_dict())
    damage(state)
    torch.save(state, 'w.pth')
    with pytest.raises(UserError, match=message):
        load_backbone(ours, 'w.pth')
    torch.testing.assert_close(ours.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize('channels', [1, 2, 4, 6, 13])
def test_the_adapted_stem_sees_grey_as_before(theirs, channels):
    ours, grey = RDNet(TINY, in_channels=channels).eval(), torch.randn(1, 1, 32, 32)
    assert f'from 3 to {channels} input' in load_backbone(ours, 'timm.pth')
    expected = theirs.forward_features(grey.repeat(1, 3, 1, 1))
    torch.testing.assert_close(ours(grey.repeat(1, channels, 1, 1))[0], expected, rtol=0, atol=1e-4)
