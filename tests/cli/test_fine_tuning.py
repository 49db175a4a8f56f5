"""`train --from` and `train --seed`."""

import shutil
from pathlib import Path

import pytest
import torch

from rdnet_mm.cfg.options import apply_options
from rdnet_mm.cfg.read import read_config
from rdnet_mm.engine.training.run import TrainFlags, place_run, train
from tests.helpers import Demo, log_of, weights

ONE_STEP = '--max-iters', 1, '--no-validate'
#: With no learning, a run ends with the weights that it started from.
STILL = *ONE_STEP, '--cfg-options', 'optim_wrapper.optimizer.lr=0'


def changed(checkpoint, start):
    ours, theirs = weights(checkpoint), weights(start)
    return sorted(key for key in ours if not ours[key].equal(theirs[key]))


@pytest.mark.parametrize('form', ['file', 'folder', 'url', 'hub'])
def test_it_starts_from_all_of_a_model_with_the_same_classes(demos, trained, server, form):
    start = trained('cls')
    served = server.folder / 'me/model/resolve/main/a.pth'
    served.parent.mkdir(parents=True)
    shutil.copy(start, served)
    url, hub = f'{server.url}/me/model/resolve/main/a.pth', 'hf://me/model/a.pth'
    source = {'file': start, 'folder': start.parent, 'url': url, 'hub': hub}[form]
    assert changed(demos['cls'].train('run', '--from', source, *STILL), start) == []


@pytest.mark.parametrize('count', [2, 3])
def test_other_classes_reset_the_class_layer_alone(demos, trained, count):
    for split in 'train', 'val':
        for old, new in list(zip(['disc', 'square', 'triangle'], 'abc', strict=True))[:count]:
            shutil.copytree(demos['cls'].root / split / old, Path('other', split, new))
    classes = (f'{part}.num_classes={count}' for part in ('model.head', 'data_preprocessor'))
    flags = '--from', trained('cls'), *STILL, *classes
    tuned = Demo('cls', Path('other')).train('run', *flags)
    assert changed(tuned, trained('cls')) == ['head.fc.bias', 'head.fc.weight']
    assert ('reset head.fc' if count == 2 else 'head.fc start(s) afresh') in log_of('run')


def test_a_detector_with_its_classes_in_another_order_resets_every_class_layer(demos, trained):
    classes = 'train_dataloader.dataset.metainfo.classes=[square,disc,triangle]'
    tuned = demos['det'].train('run', '--from', trained('det'), *STILL, classes)
    layers = {key.rpartition('.')[0] for key in changed(tuned, trained('det')) if '.bn.' not in key}
    expected = 'bbox_head.fc_cls', 'bbox_head.fc_reg', 'mask_head.conv_logits'
    assert layers == {f'roi_head.{name}' for name in expected}


def test_another_model_is_refused(demos, trained):
    assert 'does not fit' in demos['cls'].train_error('--from', trained('seg'), *ONE_STEP)
    assert '--pretrained' in demos['cls'].train_error('--from', 'a.pth', '--pretrained', 'none')


@pytest.mark.parametrize('resume', [['--resume'], ['--resume', 'run']])
def test_the_same_command_line_starts_and_then_resumes(demos, trained, resume):
    flags = '--from', trained('cls'), *resume, *STILL
    assert changed(demos['cls'].train('run', *flags), trained('cls')) == []
    last = demos['cls'].train('run', *flags, '--max-iters', 2)
    assert 'after step 1 of 2' in log_of('run')
    assert torch.load(last, weights_only=True)['meta']['iter'] == 2


def test_the_seed_decides_the_run(demos):
    runs = [demos['cls'].train(f'{i}', '--seed', s, *ONE_STEP) for i, s in enumerate([5, 5, 6])]
    assert torch.load(runs[0], weights_only=True)['meta']['seed'] == 5
    assert not changed(runs[0], runs[1]) and changed(runs[0], runs[2])
    assert '--seed -1 must be' in demos['cls'].train_error('--seed', -1)


def test_the_library_returns_the_checkpoint_and_its_scores(demos):
    cfg = apply_options(read_config(str(demos['cls'].config)), (), str(demos['cls'].root))
    place_run(cfg, 'cls', (), 'run', None)
    result = train(cfg, TrainFlags(max_iters=2))
    assert result.metrics == pytest.approx(demos['cls'].test(result.checkpoint))
