"""A checkpoint or exported weights, with no config."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.config import Config
from PIL import Image

import rdnet_mm
from rdnet_mm.cfg.parse import Code, parse_settings
from rdnet_mm.cfg.text import render
from rdnet_mm.cli.models import names_config
from rdnet_mm.engine.build import model_of
from rdnet_mm.engine.predictor import Predictor
from rdnet_mm.errors import UserError
from rdnet_mm.weights.files import as_safetensors, read_checkpoint
from tests.helpers import ROOT, TASKS, cli, cli_error

FIXTURES = ROOT / 'tests/fixtures'
OLD = FIXTURES / 'format_1'
PHOTO = np.random.default_rng(0).integers(256, size=(70, 90, 3), dtype=np.uint8)


def same_results(first, second):
    (ours,), (theirs,) = first(PHOTO), second(PHOTO)
    assert ours.classes == theirs.classes
    for name in 'pixels', 'classes', 'boxes', 'scores', 'masks':
        np.testing.assert_array_equal(getattr(ours.labels, name), getattr(theirs.labels, name))


@pytest.mark.parametrize('task', TASKS)
def test_a_checkpoint_and_its_export_predict_as_with_the_config(demos, trained, task):
    checkpoint = trained(task)
    cli('export', checkpoint.parent, '--out', 'model.safetensors')
    for file in checkpoint, 'model.safetensors':
        same_results(rdnet_mm.load(file), Predictor(demos[task].config, checkpoint))
    assert b'my data' not in Path('model.safetensors').read_bytes()


def test_a_model_from_new_works_with_its_data_and_first_weights_gone(demos, capsys):
    shutil.copytree(demos['seg'].root / 'images/train', 'private/images')
    shutil.copytree(demos['seg'].root / 'masks/train', 'private/masks')
    cli('new', 'private', '--task', 'seg', '--out', 'my.py')
    cfg, tiny = Config.fromfile('my.py'), Config.fromfile(demos['seg'].config).model
    assert cfg.test_dataloader.dataset.drawn
    cfg.model.update({key: tiny[key] for key in ('backbone', 'decode_head', 'auxiliary_head')})
    torch.save(model_of(cfg).backbone.state_dict(), 'private/first.pth')
    cfg.model.backbone.init_cfg = dict(type='Pretrained', checkpoint='private/first.pth')
    Path('tiny.py').write_text(render(cfg.to_dict()))
    brief = '--max-iters', 1, '--no-validate', '--total-batch', 2
    cli('train', 'tiny.py', *brief, '--cfg-options', 'train_dataloader.num_workers=0')
    expected = Predictor('tiny.py', 'work_dirs/tiny', scale='native')
    shutil.rmtree('private')
    Path('tiny.py').unlink()
    shutil.move('work_dirs/tiny', 'moved')

    cli('export', 'moved', '--out', 'model.safetensors')
    stored = json.dumps(read_checkpoint('model.safetensors')['meta'])
    assert 'private' not in stored and 'drawn' not in stored
    assert json.loads(stored)['training_shape'] == [96, 96]
    same_results(rdnet_mm.load('model.safetensors', scale='native'), expected)
    Image.fromarray(PHOTO).save('a.png')
    cli('predict', 'model.safetensors', '--out', 'results', 'a.png', '--scale', 'native')
    np.testing.assert_array_equal(
        Image.open('results/masks/a.png'), next(expected(PHOTO)).labels.pixels
    )
    cli('profile', 'moved', '--shape', 64, 64, '--repeats', 1)
    count = sum(p.numel() for p in expected.model.parameters())
    assert f' {count:,}\n' in capsys.readouterr().out


@pytest.mark.parametrize(
    'file', ['format_1/checkpoint.pth', 'format_2/checkpoint.pth', 'format_2/model.safetensors']
)
def test_each_stored_format_is_a_whole_model(file):
    """The fixtures are never regenerated: a later format adds its own beside them."""
    assert read_checkpoint(FIXTURES / file)['meta']['format_version'] == int(file[7])
    model = rdnet_mm.load(FIXTURES / file)
    assert model.classes == ['disc', 'square', 'triangle']
    same_results(model, Predictor(OLD / 'config.py', FIXTURES / file))


def test_weights_with_no_config_ask_for_it():
    old = read_checkpoint(OLD / 'checkpoint.pth')
    meta = {key: old['meta'][key] for key in ('format_version', 'dataset_meta')}
    Path('old.safetensors').write_bytes(as_safetensors(old['state_dict'], meta))
    Image.fromarray(PHOTO).save('a.png')
    assert 'needs its config' in cli_error('predict', 'old.safetensors', 'a.png', '--out', 'out')
    cli('predict', OLD / 'config.py', '--out', 'out', 'old.safetensors', 'a.png')
    assert json.loads(Path('out/results.json').read_text())[0]['top']


def test_the_first_argument_alone_says_which_form_is_meant():
    for folder in 'run', 'rdnet_t_in1k', 'odd.py':
        Path(folder).mkdir()
    configs = 'my.py', 'a/b.json', 'mmdet::a/b.py', 'rdnet_t_in1k', 'misspelt'
    models = 'run', './rdnet_t_in1k', 'odd.py', 'a.pth', 'gone/run', 'hf://a/b', 'a.onnx'
    assert all(map(names_config, configs)) and not any(map(names_config, models))
    assert 'a checkpoint must follow' in cli_error('export', 'my.py', '--out', 'a.onnx')
    assert 'not a config' in cli_error('export', 'a.pth', 'b.pth', '--out', 'a.onnx')
    assert 'no INPUT' in cli_error('predict', 'my.py', 'a.pth', '--out', 'out')


def test_both_writers_of_configs_are_parsed():
    settings = dict(a=dict(b=[-1, (2.5,), {'c-d': None, 1: 'e'}], f=(float('inf'), -float('inf'))))
    for text in render(settings), Config(settings).pretty_text:
        assert parse_settings(text, ['a']) == settings
    assert isinstance(parse_settings('a = dict(**b)', ['a'])['a'], Code)


@pytest.fixture
def altered(monkeypatch):
    """Loads a checkpoint whose config has these edits. Running any code leaves the file `ran`."""
    for module in 'mine', 'Resize':
        Path(f'{module}.py').write_text("open('ran', 'w').close()\nfrom torch.nn import Identity")
    monkeypatch.syspath_prepend(Path.cwd())

    def load(edits, more=''):
        checkpoint, cfg = (
            read_checkpoint(OLD / 'checkpoint.pth'),
            Config.fromfile(OLD / 'config.py'),
        )
        cfg.merge_from_dict(edits)
        checkpoint['meta']['cfg'] = render(cfg.to_dict()) + more
        torch.save(checkpoint, 'altered.pth')
        return rdnet_mm.load('altered.pth')

    yield load
    assert not Path('ran').exists() and not {'mine', 'Resize'} & sys.modules.keys()


RUN = "open('ran', 'w')"
CONV = dict(type='ConvModule', in_channels=1, out_channels=1, kernel_size=1, _delete_=True)


def as_step(**step):
    return {'test_dataloader.dataset.pipeline': [dict(type='LoadImageFromFile'), step]}


@pytest.mark.parametrize(
    ('edits', 'more'),
    [
        ({}, f'{RUN}\nimport mine\nfrom mine import Identity\nunused = {RUN}'),
        ({}, "_base_ = ['mine.py']"),
        ({'custom_imports.imports': ['mine']}, ''),
        ({'custom_hooks': [dict(type='mine.Identity')]}, ''),
        ({'test_dataloader.dataset.type': 'mine.Identity'}, ''),
        ({'model.backbone.init_cfg': dict(type='Pretrained', checkpoint='gone.pth')}, ''),
        ({'model.pretrained': 'gone.pth'}, ''),
        ({'model.type': 'mmpretrain.models.ImageClassifier', 'default_scope': None}, ''),
    ],
)
def test_what_prediction_does_not_need_is_ignored(altered, edits, more):
    same_results(altered(edits, more), Predictor(OLD / 'config.py', OLD / 'checkpoint.pth'))


@pytest.mark.parametrize(
    ('edits', 'more', 'named'),
    [
        ({}, f"model = dict(type='ImageClassifier', neck={RUN})", RUN),
        ({}, 'model = (', 'cannot be read'),
        ({}, 'model = 3', 'cannot be read'),
        ({'default_scope': 'mine'}, '', 'mine'),
        ({'model.neck._scope_': 'mine'}, '', 'mine'),
        ({'model.neck.type': 'mine.Identity'}, '', 'mine.Identity'),
        ({'model.neck.type': 'mine'}, '', 'mine'),
        ({'model.neck.type': 'torch.load'}, '', 'torch.load'),
        ({'model.neck': dict(CONV, padding_mode='mine.Identity')}, '', 'mine.Identity'),
        ({'model.backbone.act_cfg': [('type', 'mine.Identity')]}, '', 'act_cfg'),
        ({'model.test_cfg': dict(nms=dict(type=RUN))}, '', 'ran'),
        ({'model.teacher_config': 'mine.py'}, '', 'teacher_config'),
        ({'model.backbone': dict(type='TIMMBackbone', model_name='local-dir:.')}, '', 'local-dir'),
        (
            {'model.neck': dict(type='mmdet.BertModel', name='.', _delete_=True)},
            '',
            'reads other files',
        ),
        (as_step(type='mine.Identity'), '', 'mine.Identity'),
        (as_step(type='torchvision/ConvertImageDtype', dtype=f'half and {RUN}'), '', 'evaluates'),
        ({'test_dataloader.dataset.pipeline': [dict(type='LoadMine')]}, '', 'LoadMine'),
    ],
)
def test_a_model_that_needs_more_than_data_asks_for_its_config(altered, edits, more, named):
    with pytest.raises(UserError, match='needs its config') as error:
        altered(edits, more)
    assert named in str(error.value)


def test_a_type_of_another_registry_is_not_imported_as_a_module(altered):
    with pytest.raises(UserError, match='Resize is not in'):
        altered({'model.neck.type': 'Resize'})


def test_a_stock_detector_whose_class_order_is_in_doubt_asks_for_its_config(demos, trained):
    checkpoint, cfg = read_checkpoint(trained('det')), Config.fromfile(demos['det'].config)
    names = list(checkpoint['meta']['dataset_meta']['classes'])
    cfg.train_dataloader.dataset.update(type='CocoDataset', metainfo=dict(classes=names))
    checkpoint['meta']['cfg'] = render(cfg.to_dict())
    torch.save(checkpoint, 'ours.pth')
    del checkpoint['meta']['dataset_meta']['category_ids']
    torch.save(checkpoint, 'stock.pth')
    assert rdnet_mm.load('ours.pth').classes == names
    with pytest.raises(UserError, match=r'needs its config.*order of the COCO file'):
        rdnet_mm.load('stock.pth')
    cli('export', demos['det'].config, 'stock.pth', '--out', 'settled.safetensors')
    assert rdnet_mm.load('settled.safetensors').classes == names


def test_files_that_only_training_read_are_not_read(demos, trained):
    checkpoint = read_checkpoint(trained('seg'))
    cfg = Config.fromfile(demos['seg'].config)
    cfg.model.decode_head.loss_decode.class_weight = 'gone.pkl'
    checkpoint['meta']['cfg'] = render(cfg.to_dict())
    torch.save(checkpoint, 'weighted.pth')
    same_results(rdnet_mm.load('weighted.pth'), Predictor(demos['seg'].config, trained('seg')))
