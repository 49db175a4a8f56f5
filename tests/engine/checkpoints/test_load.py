"""Whole-model loading, through the commands."""

from collections import OrderedDict

import numpy as np
import pytest
import torch

from rdnet_mm.weights.layouts import our_key
from tests.helpers import cli_error, log_of, weights
from tests.weights.foreign import in_layout, timm_rdnet

pytestmark = pytest.mark.stack


def never_fetches(server):
    """Options that name ImageNet weights on `server`, which has none."""
    settings = ('_delete_=True', 'type=Pretrained', f'checkpoint={server.url}/absent.pth')
    return '--cfg-options', *(f'model.backbone.init_cfg.{setting}' for setting in settings)


def test_a_resume_and_a_load_from_fetch_no_imagenet_weights(demos, server):
    seg, options = demos['seg'], never_fetches(server)
    first = seg.train('run', '--max-iters', 2, '--no-validate')
    seg.train('run', '--max-iters', 2, '--no-validate', '--resume', *options)
    seg.train('tuned', '--max-iters', 1, '--no-validate', *options, f'load_from={first}')
    assert not server.requests

    message = seg.train_error(*options)
    assert '--pretrained FILE' in message and '--pretrained none' in message


def test_a_fused_checkpoint_scores_the_same_under_the_stock_heads(demos, trained):
    stock = 'model.decode_head.type=UPerHead', 'model.auxiliary_head.type=FCNHead'
    fused = demos['seg'].test(trained('seg'))
    expected = demos['seg'].test(trained('seg'), '--cfg-options', *stock)
    assert fused.pop('loss') == pytest.approx(expected.pop('loss'), abs=2e-5)
    assert fused['mIoU'] > 0 and fused == expected


@pytest.mark.parametrize('task', ['seg', 'det'])
def test_a_classifier_trained_here_is_a_dense_models_start(demos, trained, task):
    options = '--cfg-options', 'optim_wrapper.optimizer.lr=0'
    flags = '--max-iters', 1, '--no-validate', '--pretrained', trained('cls'), *options
    start, classifier = weights(demos[task].train('run', *flags)), weights(trained('cls'))
    shared = [key for key in classifier if key.startswith(('backbone.stem', 'backbone.blocks'))]
    assert shared and all(torch.equal(start[key], classifier[key]) for key in shared)


def test_a_checkpoint_of_another_model_is_refused(demos, trained):
    seg = demos['seg']
    message = cli_error('test', seg.config, trained('cls'), *seg.args('run'))
    assert 'missing: decode_head' in message and '--pretrained' in message
    fewer = '--cfg-options', 'model.decode_head.num_classes=3'
    assert 'conv_seg' in cli_error('test', seg.config, trained('seg'), *seg.args('run'), *fewer)


def test_fine_tuning_resets_just_the_class_layers(demos, trained):
    flags = '--max-iters', 1, '--no-validate', '--cfg-options', f'load_from={trained("det")}'
    heads = (f'model.roi_head.{head}_head.num_classes=5' for head in ('bbox', 'mask'))
    demos['det'].train('run', *flags, *heads)
    layers = 'bbox_head.fc_cls, roi_head.bbox_head.fc_reg, roi_head.mask_head.conv_logits'
    assert f'reset roi_head.{layers} for the new' in log_of('run')
    narrower = 'model.roi_head.bbox_head.fc_out_channels=64'
    assert 'misshapen' in demos['det'].train_error(*flags, narrower)


def as_mmcv_1_wrote(state):
    """A whole model in the layout of the authors' release, with mmcv 1.x's metadata."""
    theirs = in_layout(timm_rdnet().state_dict(), 'authors_mmseg')
    names = {'backbone.' + our_key(key.removeprefix('backbone.')): key for key in theirs}
    renamed = OrderedDict(
        (names.get(key, key.replace('.out_norms.', '.norm_modules.')), value)
        for key, value in state.items()
    )
    renamed._metadata = OrderedDict({'': dict(version=1), 'neck.fpn_convs.0.bn': dict(version=2)})
    meta = dict(
        mmcv_version='1.7.0',
        env_info='sys.platform: linux',
        config="open('ran', 'w')",
        CLASSES=('a', 'b'),
        PALETTE=np.zeros((2, 3), dtype=np.uint8),
        hook_msgs=dict(best_score=np.float64(0.4)),
        fp16=dict(loss_scaler=dict(scale=512.0, _growth_tracker=3)),
        epoch=36,
        iter=263880,
    )
    return dict(meta=meta, state_dict=renamed, optimizer=dict(state={}, param_groups=[]))


@pytest.mark.parametrize('task', ['seg', 'det'])
def test_the_authors_checkpoints_load_whole_from_the_hub(demos, trained, server, task):
    released = as_mmcv_1_wrote(weights(trained(task)))
    assert not any('.blocks.' in key for key in released['state_dict'])
    file = server.folder / 'o/r/resolve/main/rdnet_tiny/epoch_36.pth'
    file.parent.mkdir(parents=True)
    torch.save(released, file)
    assert demos[task].test('hf://o/r/rdnet_tiny/epoch_36.pth') == demos[task].test(trained(task))
