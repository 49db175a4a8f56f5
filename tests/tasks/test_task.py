import ast
import json
import re
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from PIL import Image

from rdnet_mm.analysis.exported import load_exported
from rdnet_mm.engine.build import class_count
from rdnet_mm.tasks import TASKS, all_tasks
from tests.helpers import ROOT, cli, cli_error, last_checkpoint, python
from tests.tasks import toy
from tests.tasks.toy import COLOURS

SAMPLE_FIELDS = {'gt_sem_seg', 'pred_sem_seg', 'pred_instances', 'pred_score'}


@pytest.fixture
def toy_run():
    """Trains the toy toolbox's model. Nothing has told the package of its task yet."""
    for colour in COLOURS:
        Image.new('RGB', (8, 8), colour).save(f'{colour}.png')
    samples = [dict(img_path=f'{colour}.png', gt_label=i) for i, colour in enumerate(COLOURS)]
    Path('labels.json').write_text(json.dumps(dict(metainfo={}, data_list=samples)))
    pipeline = [dict(type='LoadImageFromFile'), dict(type='PackColour')]
    dataset = dict(type='Swatches', ann_file='labels.json', pipeline=pipeline)
    loader = dict(batch_size=3, sampler=dict(type='DefaultSampler'), dataset=dataset)
    settings = dict(
        default_scope='toybox',
        model=dict(type='ColourModel', num_classes=3),
        train_dataloader=loader,
        train_cfg=dict(by_epoch=False, max_iters=10),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=1.0)),
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=10)),
    )
    Config(settings).dump('train.py')
    Config(settings | dict(test_dataloader=loader)).dump('toy.py')
    cli('train', 'train.py', '--work-dir', 'run')
    return last_checkpoint('run')


def test_another_toolbox_trains_but_is_never_taken_for_a_classifier(toy_run):
    for command in (
        ('predict', 'toy.py', toy_run, 'red.png', '--out', 'out'),
        ('export', 'toy.py', toy_run, '--out', 'toy.pt2'),
        ('profile', 'toy.py'),
    ):
        assert "`default_scope` is 'toybox', which is not one of mmseg" in cli_error(*command)


def test_a_task_is_added_in_one_place(toy_run, monkeypatch, capsys):
    monkeypatch.setitem(TASKS, 'toy', toy.__name__)

    cli('check', 'toy.py')
    assert 'Swatches by class' in capsys.readouterr().out
    cli('profile', 'toy.py', '--repeats', 1)
    assert re.search(r'Input +20×30.*\nParameters +12\n', capsys.readouterr().out)
    cli('predict', 'toy.py', toy_run, '*.png', '--out', 'out')
    results = json.loads(Path('out/results.json').read_text())
    assert {Path(r['file_name']).stem: r['colour'] for r in results} == {c: c for c in COLOURS}
    if torch.__version__ >= '2.6':
        cli('export', 'toy.py', toy_run, '--out', 'toy.pt2')
        run, _ = load_exported(Path('toy.pt2'), '.pt2')
        bgr_swatches = (2 * torch.eye(3).flip(1) - 1)[..., None, None].repeat(1, 1, 8, 8)
        assert run(bgr_swatches)[0].argmax(dim=1).tolist() == [0, 1, 2]


def test_the_tasks_import_no_toolbox():
    code = 'import sys, rdnet_mm.tasks as tasks\n'
    code += 'print([task.toolbox in sys.modules for task in tasks.all_tasks()])'
    assert python(code).endswith('[False, False, False]\n')


def branches_on(names, source, dict_keys=True):
    """The lines that compare with one of `names`, or that use one as a dict's key or a `case`."""
    for node in ast.walk(ast.parse(source)):
        keys = filter(None, node.keys) if dict_keys and isinstance(node, ast.Dict) else ()
        for part in [node] if isinstance(node, ast.Compare | ast.MatchValue) else keys:
            if any(isinstance(x, ast.Constant) and x.value in names for x in ast.walk(part)):
                yield part.lineno


def test_only_tasks_data_and_compat_branch_on_a_task():
    names = {name for task in all_tasks() for name in (task.name, task.toolbox)}
    samples = "x == 'mmseg'\nx in ('det', 'y')\n{'cls': 1}[x]\nscope('mmdet')"
    assert sorted(branches_on(names, samples)) == [1, 2, 3]

    found = []
    for file in (ROOT / 'rdnet_mm').rglob('*.py'):
        path = file.relative_to(ROOT / 'rdnet_mm')
        # A registered model reads its own toolbox's samples.
        banned = names if path.parts[0] == 'models' else names | SAMPLE_FIELDS
        # The backbone table is data: an entry may list a backbone's options for a task.
        keys = path != Path('weights/backbones.py')
        if path.parts[0] not in ('tasks', 'data', 'compat'):
            found += [f'{path}:{line}' for line in branches_on(banned, file.read_text(), keys)]
    assert not found


def test_the_class_count_does_not_depend_on_the_order_of_the_heads():
    rpn, roi = dict(rpn_head=dict(num_classes=1)), dict(roi_head=dict(num_classes=80))
    assert [class_count(Config(dict(model=m))) for m in (rpn | roi, roi | rpn)] == [80, 80]
