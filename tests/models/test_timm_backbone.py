"""timm's own models are the oracle: our wrapper must give their features and their logits."""

import re

import pytest
import safetensors.torch
import timm
import torch
from mmengine.model import convert_sync_batchnorm

from rdnet_mm.errors import UserError
from rdnet_mm.models.timm_backbone import Timm
from tests.helpers import randomise

ALL = (0, 1, 2, 3)
RESNET, CONVNEXT, EFFICIENTNET = 'test_resnet', 'test_convnext', 'test_efficientnet'
SWIN = 'swin_tiny_patch4_window7_224'
SMALL = {SWIN: dict(embed_dim=12, depths=(2, 2, 2, 1), num_heads=(1, 1, 2, 2))}


def loaded(arch, file='w.safetensors', **options):
    init_cfg = dict(type='Pretrained', checkpoint=file)
    backbone = Timm(arch, init_cfg=init_cfg, **SMALL.get(arch, {}), **options)
    backbone.init_weights()
    return backbone


def saved(arch, **options):
    """timm's model, with its weights in w.safetensors as they would be on the hub."""
    model = randomise(timm.create_model(arch, **SMALL.get(arch, {}), **options)).eval()
    safetensors.torch.save_file(model.state_dict(), 'w.safetensors')
    return model


@pytest.mark.parametrize('arch', [RESNET, CONVNEXT, EFFICIENTNET, SWIN])
def test_it_gives_timms_maps_and_the_vector_that_timms_classifier_reads(arch):
    whole, x = saved(arch), torch.randn(1, 3, 224, 224)
    source = dict(pretrained=True, pretrained_cfg_overlay=dict(file='w.safetensors'))
    maps = timm.create_model(arch, features_only=True, **source, **SMALL.get(arch, {})).eval()
    expected = [y.permute(0, 3, 1, 2) if arch == SWIN else y for y in maps(x)[-4:]]
    ours = loaded(arch, out_indices=ALL).eval()
    torch.testing.assert_close(list(ours(x)), expected)
    assert ours.out_channels == tuple(y.shape[1] for y in expected)
    assert all(y.is_contiguous() for y in ours(torch.randn(1, 3, 96, 160)))

    pooled = loaded(arch, gap_before_final_norm=True).eval()
    torch.testing.assert_close(whole.get_classifier()(pooled(x)[0]), whole(x))
    assert pooled.out_channels == (pooled.classifier_channels,)


@pytest.mark.parametrize('arch', [RESNET, CONVNEXT, EFFICIENTNET, SWIN])
@pytest.mark.parametrize(
    'options', [dict(out_indices=ALL), dict(out_indices=(0, 2)), dict(gap_before_final_norm=True)]
)
def test_every_trainable_parameter_gets_a_gradient(arch, options):
    backbone = Timm(arch, **SMALL.get(arch, {}), **options)
    sum(y.sum() for y in backbone(torch.randn(2, 3, 64, 64))).backward()
    assert [n for n, p in backbone.named_parameters() if p.requires_grad and p.grad is None] == []


@pytest.mark.parametrize(
    ('stages', 'frozen'), [(0, 'conv1|bn1'), (2, 'conv1|bn1|layer1|layer2'), (4, '')]
)
def test_frozen_stages_keep_their_weights_and_statistics(stages, frozen):
    backbone = Timm(RESNET, frozen_stages=stages).train()
    for name, parameter in backbone.net.named_parameters():
        assert parameter.requires_grad == (not re.match(frozen, name)), name
    backbone(torch.randn(2, 3, 64, 64))
    for name, count in backbone.net.named_buffers():
        if name.endswith('num_batches_tracked'):
            assert count == (0 if re.match(frozen, name) else 1), name


def test_depths_rise_block_by_block_to_the_head():
    depth = Timm('resnet18').get_layer_depth
    names = ['net.conv1', 'net.layer1.0.conv1', 'net.layer1.1.bn2', 'net.layer4.1.conv2']
    assert [depth(f'b.{name}.weight', 'b.') for name in names] == [(i, 10) for i in (0, 1, 2, 8)]
    assert depth('head.fc.weight', 'b.') == depth('b.out_norms.0.weight', 'b.') == (9, 10)


@pytest.mark.parametrize('arch', [RESNET, CONVNEXT])
def test_checkpointing_saves_memory_and_changes_no_gradient_or_statistic(arch):
    saved(arch)
    x, results = torch.randn(2, 3, 64, 64), []
    for with_cp in False, True:
        backbone = loaded(
            arch, out_indices=ALL, with_cp=with_cp, drop_path_rate=0.3, frozen_stages=1
        )
        sizes = []
        torch.manual_seed(1)
        count = lambda t, sizes=sizes: sizes.append(t.numel()) or t  # noqa: E731
        with torch.autograd.graph.saved_tensors_hooks(count, lambda t: t):
            loss = sum(y.square().mean() for y in backbone(x))
        loss.backward()
        gradients = [p.grad for p in backbone.parameters() if p.requires_grad]
        results.append((sum(sizes), gradients, list(backbone.buffers())))
    assert results[1][0] < results[0][0] / 2
    torch.testing.assert_close(results[1][1:], results[0][1:])


@pytest.mark.parametrize('bands', [1, 4, 13])
def test_any_number_of_bands_responds_to_grey_as_rgb_does(bands):
    saved(RESNET)
    grey = torch.randn(1, 1, 64, 64)
    got = loaded(RESNET, in_channels=bands).eval()(grey.repeat(1, bands, 1, 1))
    expected = loaded(RESNET).eval()(grey.repeat(1, 3, 1, 1))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_a_dilated_model_takes_the_same_weights():
    saved(RESNET)
    maps = loaded(RESNET, out_indices=ALL, output_stride=8)(torch.randn(2, 3, 64, 64))
    assert [y.shape[2] for y in maps] == [16, 8, 8, 8]


def test_it_loads_a_trained_model_and_a_features_only_file():
    trained = randomise(Timm(CONVNEXT, out_indices=ALL, out_norm_cfg=dict(type='LN')))
    state = {f'backbone.{key}': value for key, value in trained.state_dict().items()}
    torch.save({'state_dict': state | {'head.weight': torch.ones(1)}}, 'trained.pth')
    ours = loaded(CONVNEXT, 'trained.pth', out_indices=ALL, out_norm_cfg=dict(type='LN'))
    torch.testing.assert_close(ours.state_dict(), trained.state_dict())

    maps, x = saved(CONVNEXT, features_only=True), torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(list(loaded(CONVNEXT, out_indices=ALL).eval()(x)), maps(x))


@pytest.mark.parametrize(
    ('other', 'problem'),
    [(dict(depths=(1, 2, 5, 2)), 'unused: stages.2'), (dict(depths=(1, 2, 3, 2)), 'missing')],
)
def test_weights_of_another_depth_are_refused(other, problem):
    saved(CONVNEXT, **other)
    with pytest.raises(UserError, match=f'does not fit timm/{CONVNEXT}.\n  {problem}'):
        loaded(CONVNEXT)


@pytest.mark.parametrize(
    ('arch', 'options', 'reason'),
    [
        ('test_vit', {}, r'feature maps at strides \[16\]'),
        ('convnext_tiney', {}, 'Did you mean convnext_tiny'),
        ('resnet18.nope', {}, 'It has resnet18.a1_in1k'),
        ('hf-hub:timm/resnet18.a1_in1k', {}, 'has no model called'),
        ('efficientformerv2_s0', {}, 'does not take images of any size'),
        (SWIN, dict(output_stride=8, **SMALL[SWIN]), 'cannot be built with .*output_stride'),
    ],
)
def test_an_unsuitable_model_is_refused_with_the_reason(arch, options, reason):
    with pytest.raises(UserError, match=reason):
        Timm(arch, **options)


def test_a_missing_timm_is_named(monkeypatch):
    monkeypatch.setattr('rdnet_mm.weights.timm_models.find_spec', lambda name: None)
    with pytest.raises(UserError, match='pip install timm'):
        Timm(RESNET)


def test_a_conversion_to_syncbn_cannot_drop_the_activations_unnoticed():
    with pytest.raises(UserError, match='dropped their activations'):
        convert_sync_batchnorm(Timm(EFFICIENTNET)).train()


@pytest.mark.hub
@pytest.mark.parametrize('arch', ['resnet18.a1_in1k', 'convnext_tiny.fb_in1k'])
def test_the_hubs_weights_give_timms_logits(arch):
    whole, x = timm.create_model(arch, pretrained=True).eval(), torch.randn(1, 3, 96, 96)
    ours = loaded(arch, f'hf://timm/{arch}', gap_before_final_norm=True).eval()
    torch.testing.assert_close(whole.get_classifier()(ours(x)[0]), whole(x))
