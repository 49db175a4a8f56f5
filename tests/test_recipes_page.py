"""Each section of docs/recipes.md, run as it is written, but briefly and on a small network."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rdnet_mm.cfg.read import read_config
from rdnet_mm.engine.build import model_of
from rdnet_mm.engine.check import build_datasets
from tests.helpers import ROOT, cli, last_checkpoint, log_of, weights
from tests.oracle import edit_json, logged
from tests.test_docs import blocks, commands
from tests.tiny_backbone import tiny_rdnet  # noqa: F401

pytestmark = pytest.mark.slow
_, *PARTS = re.split(r'^## (.*)\n', (ROOT / 'docs/recipes.md').read_text(), flags=re.MULTILINE)
SECTIONS = dict(zip(PARTS[::2], PARTS[1::2], strict=True))
OPTIONS = '--cfg-options', *(f'{split}_dataloader.num_workers=0' for split in ('train', 'val'))
ONE_STEP = '--max-iters', 1
#: With no learning, a run ends with the weights that it started from.
STILL = '--cfg-options', 'optim_wrapper.optimizer.lr=0'
FEW_BOXES = '--no-validate', '--cfg-options', 'model.train_cfg.rcnn.sampler.num=8'


@pytest.fixture
def data(demos):
    return lambda task: shutil.copytree(demos[task].root, 'my_data')


def follow(title, *train_flags, only=('new', 'swap', 'train')):
    """Save the section's configs, and run its commands. Training goes to the folder `run`."""
    page = Path('section.md')
    page.write_text(SECTIONS[title])
    for code in blocks(page, 'python'):
        Path(code.partition('\n')[0].removeprefix('# ')).write_text(code)
    for arguments in commands(page):
        if arguments[0] == 'train':
            arguments += ['--work-dir', 'run', *OPTIONS, *train_flags]
            arguments += [] if '--from' in arguments else ['--pretrained', 'none']
        if arguments[0] in only:
            cli(*arguments)


def changed_layers(start):
    trained = weights(last_checkpoint('run'))
    learnt = (key for key in trained if key.endswith(('weight', 'bias', 'gamma')))
    return {key.rpartition('.')[0] for key in learnt if not trained[key].equal(start[key])}


def test_every_section_is_followed():
    assert [title for title in SECTIONS if title not in Path(__file__).read_text()] == []


def test_rare_classes(data):
    data('seg')
    follow('Rare classes', *ONE_STEP)
    assert 'decode.loss_dice: 0.' in log_of('run')


def test_rare_objects(data):
    def leave_one(coco):
        first = coco['annotations'][0]
        others = (a for a in coco['annotations'] if a['category_id'] != first['category_id'])
        coco['annotations'] = [first, *others]

    edit_json(next(Path(data('det')).rglob('*train*.json')), leave_one)
    follow('Rare classes in detection', *ONE_STEP, *FEW_BOXES)
    dataset = build_datasets(read_config('my_repeated.py'), ['train'])['train']
    assert dataset.repeat_indices.count(0) == 3  # sqrt(0.5 * 12), rounded up


def test_early_stopping_stops_and_keeps_its_count_over_a_resume(data):
    def validated():
        return sorted({line['step'] for line in logged('accuracy/top1')})

    data('cls')
    follow('Early stopping', *STILL, '--max-iters', 12)
    assert validated() == [6, 12]  # an epoch has 6 steps
    for _ in range(2):
        follow('Early stopping', *STILL, only=['train'])
        assert validated() == [6, 12, 18, 24]
        assert torch.load(last_checkpoint('run'), weights_only=True)['meta']['iter'] == 24


def test_tensorboard_gets_the_scalars_of_the_log(data):
    data('cls')
    follow('TensorBoard', '--max-iters', 3, '--cfg-options', 'default_hooks.logger.interval=1')
    (file,) = Path('run').rglob('events.out.tfevents.*')
    events = EventAccumulator(str(file)).Reload()
    for name in 'train/loss', 'train/lr', 'val/loss', 'val/accuracy/top1':
        steps = [1, 2, 3] if name.startswith('train') else [3]
        found, expected = events.Scalars(name), [line[name] for line in logged(name)]
        assert [event.step for event in found] == steps
        assert [event.value for event in found] == pytest.approx(expected)


def test_fine_tuning_an_own_checkpoint(data):
    cli('new', data('cls'), '--out', 'earlier.py')
    cli('train', 'earlier.py', '--pretrained', 'none', *ONE_STEP, *OPTIONS)
    follow('Fine-tuning your own checkpoint', *ONE_STEP, *STILL)
    assert changed_layers(weights(last_checkpoint('work_dirs/earlier'))) == set()


def release(server, config, name):
    """Serve a checkpoint of the shipped `config` in place of the authors' file."""
    file = server.folder / 'naver-ai' / name.replace('/', '/resolve/main/', 1)
    file.parent.mkdir(parents=True)
    state = model_of(read_config(config)).state_dict()
    torch.save({'state_dict': state}, file)
    return state


def test_fine_tuning_from_ade20k(data, server):
    data('seg')
    name = 'rdnet_upernet_ade20k_160k/rdnet_tiny/iter_160000.pth'
    start = release(server, 'upernet_rdnet_t_ade20k', name)
    follow("Fine-tuning the authors' ADE20K model", *ONE_STEP, *STILL, '--no-validate')
    assert changed_layers(start) == {'decode_head.conv_seg', 'auxiliary_head.conv_seg'}


def test_fine_tuning_from_coco(data, server):
    data('det')
    name = 'rdnet_mask_rcnn_coco_3x/rdnet_tiny/epoch_36.pth'
    start = release(server, 'mask_rcnn_rdnet_t_3x_coco', name)
    follow("Fine-tuning the authors' COCO model", *ONE_STEP, *STILL, *FEW_BOXES)
    layers = 'bbox_head.fc_cls', 'bbox_head.fc_reg', 'mask_head.conv_logits'
    assert changed_layers(start) == {f'roi_head.{name}' for name in layers}


def test_another_crop_size(data):
    data('seg')
    follow('Another crop size', *ONE_STEP)
    model = read_config('my_small.py').model
    assert model.data_preprocessor.size == model.test_cfg.crop_size == (128, 128)
    assert len(logged('mIoU')) == 1


def test_another_detector(data):
    data('det')
    follow('Another detector', *ONE_STEP)
    trained = weights(last_checkpoint('run'))
    assert len(trained['bbox_head.retina_cls.bias']) == 9 * 3  # anchors and classes
    assert any('.mixers.' in key for key in trained)
    assert read_config('my_retinanet.py').optim_wrapper == read_config('my.py').optim_wrapper


def test_speeding_up_an_existing_config(demos):
    old = read_config(str(demos['seg'].config))
    for part in old.model, old.model.decode_head, old.model.auxiliary_head:
        part.type = part.type.removeprefix('Fused')
    old.dump('my_old.py')
    follow('Speeding up an existing config', *ONE_STEP, '--data-root', demos['seg'].root)
    assert read_config('my_fast.py').model.decode_head.type == 'FusedUPerHead'
    model_of(old).load_state_dict(weights(last_checkpoint('run')))
