"""What training may replace in its work folder."""

import shutil
from pathlib import Path

import pytest
from mmengine.config import Config

from tests.helpers import cli, cli_error, last_checkpoint, log_of

pytestmark = pytest.mark.stack
QUICK = '--total-batch', 2, '--max-iters', 1, '--no-validate'
SGD = 'optim_wrapper.optimizer.type=SGD'


def config_at(path, base):
    path = Path(path)
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'# my notes\n_base_ = {str(base)!r}\n')
    return path


@pytest.mark.parametrize(('given', 'flags'), [('exp/my.py', []), ('child/my.py', ['--overwrite'])])
def test_a_config_or_its_base_in_the_work_folder_is_left_alone(demos, given, flags):
    source = config_at('exp/my.py', demos['cls'].config)
    config_at('child/my.py', '../exp/my.py')
    before = source.read_text()
    cli('train', given, *demos['cls'].args('exp'), *QUICK, *flags)
    assert source.read_text() == before
    resolved = Config.fromfile('exp/my_resolved.py')
    assert resolved.max_steps == 1 and 'overwrite' not in resolved


@pytest.mark.parametrize('name', ['cls.py', 'curves.png'])
def test_a_file_of_the_users_needs_overwrite(demos, name):
    Path('run').mkdir()
    Path('run', name).write_text('mine')
    assert f'{name} already exists' in demos['cls'].train_error(*QUICK)
    assert Path('run', name).read_text() == 'mine' and '(train)' not in log_of('run')
    demos['cls'].train('run', *QUICK, '--overwrite')
    assert Path('run', name).read_bytes() != b'mine'


@pytest.mark.parametrize('recorded', [True, False], ids=['this release', 'release 0.1'])
def test_an_earlier_runs_files_are_replaced_unless_they_were_edited(demos, recorded):
    cls, dump = demos['cls'], Path('run/cls.py')
    cls.train('run', *QUICK)
    if not recorded:
        Path('run/.rdnet-mm-results').unlink()
    (log,) = Path('run').glob('*/*.log')
    log.rename(log.with_stem('earlier'))  # the next run may start within the same second
    text = dump.read_text()
    dump.write_text(text + 'mine = 1\n')
    assert 'cls.py already exists' in cli_error('train', cls.config, *cls.args('run'), *QUICK)
    dump.write_text(text)
    # This one ends after it has written its config, and before it has drawn its curves.
    assert 'trained with AdamW' in cls.train_error(*QUICK, '--resume', '--cfg-options', SGD)
    cls.train('run', *QUICK, '--max-iters', 2, '--resume')
    assert Config.fromfile(dump).max_steps == 2


def test_a_work_folder_among_the_images_is_refused(demos):
    shutil.copytree(demos['cls'].root, 'data')
    folders = '--data-root', 'data', '--work-dir', 'data/train/disc/run'
    assert 'curves.png' in cli_error('train', demos['cls'].config, *folders, *QUICK)
    assert not list(Path('data').rglob('curves.png'))


def test_resuming_from_the_work_folder_by_name_is_a_bare_resume(demos):
    demos['cls'].train('run', *QUICK)
    demos['cls'].train('run', *QUICK, '--max-iters', 8, '--resume', 'run')
    assert 'after step 1 of 8' in log_of('run') and not list(Path('run').glob('before_*'))
    demos['cls'].train('other', *QUICK, '--max-iters', 9, '--resume', 'run')
    assert 'Resumed run/epoch_2.pth after step 8 of 9' in log_of('other')


def test_the_work_folder_leads_to_checkpoints_that_are_kept_elsewhere(demos, monkeypatch):
    cls = demos['cls']
    cls.train('run', *QUICK, '--cfg-options', 'default_hooks.checkpoint.out_dir=elsewhere')
    saved = Path('elsewhere/run/epoch_1.pth').absolute()
    assert last_checkpoint('run') == saved
    monkeypatch.chdir('elsewhere')
    assert cls.test('../run') == cls.test(saved)
