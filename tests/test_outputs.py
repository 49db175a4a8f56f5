"""The rule for outputs, on plain files. tests/cli/test_outputs.py holds each command to it."""

import shutil
import sys
from pathlib import Path

import pytest
from mmengine.config import Config

from rdnet_mm.cfg.inputs import config_inputs
from rdnet_mm.errors import UserError
from rdnet_mm.outputs import RECORD, Outputs, write_result


def put(name, text='mine'):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return Path(name)


def run(text='result', command='test', **options):
    with Outputs(command, files=['a.json'], folders=['out'], **options):
        put('a.json', text), put('out/deep/b.png', text)


def test_a_command_replaces_its_own_results_even_after_they_have_moved(tmp_path, monkeypatch):
    Path('first').mkdir()
    monkeypatch.chdir('first')
    run('one')
    shutil.copytree(tmp_path / 'first', tmp_path / 'second')
    monkeypatch.chdir(tmp_path / 'second')
    run('two')
    assert Path('out/deep/b.png').read_text() == 'two'
    assert [path.name for path in Path('out').iterdir()] == ['deep']


@pytest.mark.parametrize(
    ('name', 'reason'),
    [('a.json', 'edited'), ('out/deep/b.png', 'edited'), ('out/new.png', 'no record')],
)
def test_an_edited_or_added_file_needs_overwrite(name, reason):
    run()
    put(name, 'RESULT')
    with pytest.raises(UserError, match=f'{name} already exists.*{reason}.*--overwrite'):
        run()
    assert Path(name).read_text() == 'RESULT'
    run(overwrite=True)
    assert Path('a.json').read_text() == 'result'


def test_overwrite_does_not_adopt_the_files_that_it_left_alone():
    put('out/mine.png')
    run(overwrite=True)
    with pytest.raises(UserError, match=r'mine\.png already exists'):
        run()


def test_the_results_of_another_command_need_overwrite():
    run(command='predict')
    with pytest.raises(UserError, match='no record that `test` wrote it'):
        run()


@pytest.mark.parametrize('given', ['data', 'data/labels.png'])
@pytest.mark.parametrize('name', ['a.json', 'out/b.png'])
@pytest.mark.parametrize('link', ['hard', 'to the input', 'from the input'])
def test_an_input_is_never_replaced_under_any_name(link, name, given):
    output, labels = Path(name).absolute(), put('data/labels.png').absolute()
    Path('out').mkdir()
    if link == 'from the input':
        labels.rename(output)
        labels.symlink_to(output)
    else:
        (output.hardlink_to if link == 'hard' else output.symlink_to)(labels)
    with pytest.raises(UserError, match='is an input'):
        run(inputs=[given], overwrite=True)
    assert labels.read_text() == 'mine'


def test_linked_folders_are_followed_once():
    put('store/labels.png')
    for link, target in (('out', 'store'), ('data/masks', '../store'), ('data/loop', '.')):
        Path(link).parent.mkdir(exist_ok=True)
        Path(link).symlink_to(target)
    with pytest.raises(UserError, match='is an input'):
        run(inputs=['data'], overwrite=True)


def test_results_may_lie_below_the_data_but_not_be_the_data():
    run(inputs=['.'])
    run('again', inputs=['.'])
    for given in 'out', 'out/deep', 'a.json':
        with pytest.raises(UserError, match='is an input'):
            run(inputs=[given])


def test_an_interrupted_run_can_be_run_again():
    with pytest.raises(KeyboardInterrupt), Outputs('test', folders=['out']):
        put('out/half.png')
        raise KeyboardInterrupt
    with Path(RECORD).open('a') as record:
        record.write('\n["test", "out/cut sh')
    run()
    run('again')
    assert Path('a.json').read_text() == 'again'


def test_a_kill_between_the_record_and_the_rename_leaves_a_known_result(monkeypatch):
    write_result('test', Path('a.json'), lambda path: path.write_text('old'))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, 'replace', lambda *_: sys.exit())
        write_result('test', Path('a.json'), lambda path: path.write_text('new'))
    assert Path('a.json').read_text() == 'old'
    run()


def test_ranks_share_the_record():
    ranks = [Outputs('test', folders=['out']) for _ in range(2)]
    for number, outputs in enumerate(ranks):
        with outputs:
            put(f'out/{number}.png')
    run()


def test_a_place_that_cannot_be_written_is_refused_at_once():
    put('file'), put('folder/x')
    for options, message in (
        (dict(folders=['file']), 'is a file'),
        (dict(files=['folder']), 'is a folder'),
        (dict(files=['file/a/b.json']), 'not a folder that you can write in'),
    ):
        with pytest.raises(UserError, match=message):
            Outputs('test', overwrite=True, **options)


@pytest.mark.parametrize(
    'inherit',
    [
        "_base_ = '../base/{}.py'",
        'from mmengine.config import read_base\nwith read_base():\n    from ..base.{} import *',
    ],
)
def test_the_inputs_of_a_config(inherit):
    data = ['data/train.json', 'data/images/a.png', 'truth.json', 'run/epoch_1.pth', 'start.pth']
    list(map(put, [*data, 'data/unused.txt']))
    put('run/last_checkpoint', '/moved/run/epoch_1.pth')
    put('base/root.py', "model = dict(init_cfg=dict(type='Pretrained', checkpoint='start.pth'))")
    put('base/middle.py', inherit.format('root'))
    put(
        'exp/my.py',
        inherit.format('middle') + '\n'
        "one = dict(data_root='data', ann_file='train.json', data_prefix=dict(img='images'))\n"
        "train_dataloader = dict(dataset=dict(type='RepeatDataset', dataset=one))\n"
        "test_evaluator = [dict(ann_file='truth.json')]",
    )
    found = {path.resolve() for path in config_inputs(Config.fromfile('exp/my.py'), 'run')}
    expected = {*data, 'data/images', 'exp/my.py', 'base/middle.py', 'base/root.py'} - {data[1]}
    assert found == {Path(name).resolve() for name in expected}


def test_only_images_are_kept_out_of_a_folder_that_is_searched_for_them():
    searched = [Path('data')]
    Outputs('test', files=['data/scores.json'], folders=['data_results'], searched=searched)
    for images in dict(files=['data/a.png']), dict(folders=['data/new/masks']):
        with pytest.raises(UserError, match='would be read as data'):
            Outputs('test', **images, searched=searched, overwrite=True)
