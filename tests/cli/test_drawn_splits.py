"""The splits that the configs from `new` train and validate on, for each task."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from rdnet_mm.cfg.read import read_config
from rdnet_mm.engine.check import build_datasets
from tests.helpers import TASKS, cli, cli_error
from tests.oracle import save

pytestmark = pytest.mark.stack
#: What the first release held out of 0.png to 9.png.
RELEASED = {
    'seg': {'images/0.png', 'images/6.png'},
    'det': {'images/1.png', 'images/4.png'},
    'cls': {'a/6.png', 'b/4.png', 'a/5.png', 'b/7.png'},
}


def write(task, stems, suffix='.png', classes=('a', 'b')):
    """Add images of noise with labels. A classifier has each stem in each class."""
    root, rng = Path('data'), np.random.default_rng(len(list(Path().rglob('*'))))
    for stem in stems:
        for folder in classes if task == 'cls' else ['images']:
            save(root / folder / (stem + suffix), rng.integers(0, 256, (32, 32, 3), np.uint8))
        if task == 'seg':
            save(root / 'masks' / f'{stem}.png', np.tri(32, dtype=np.uint8))
    if task == 'det':
        files = sorted(p.relative_to('data/images').as_posix() for p in root.rglob('images/**/*.*'))
        coco = dict(
            images=[dict(id=i, file_name=file) for i, file in enumerate(files)],
            annotations=[
                dict(id=i, image_id=i, category_id=1, bbox=[4, 4, 20, 20])
                for i in range(len(files))
            ],
            categories=[dict(id=1, name='thing')],
        )
        (root / 'labels.json').write_text(json.dumps(coco))


def sides(cfg):
    """The training and the validation images, relative to the data's root."""
    root = cfg.train_dataloader.dataset.data_root
    return [
        {os.path.relpath(dataset.get_data_info(i)['img_path'], root) for i in range(len(dataset))}
        for dataset in build_datasets(cfg, ('train', 'val')).values()
    ]


def pictures(images):
    return {image.partition('_')[0].partition('.')[0] for image in images}


@pytest.mark.parametrize('task', TASKS)
def test_twins_stay_together_and_more_data_moves_none(task):
    write(task, [f'p{n}_png.rf.{turn:032x}' for n in range(10) for turn in range(3)])
    cli('new', 'data', '--out', 'new.py')
    cfg = read_config('new.py')
    train, val = sides(cfg)
    assert len(train) == 4 * len(val) and pictures(train).isdisjoint(pictures(val))

    # One new file is a training image by name and a validation image by content.
    bridge = f'{min(pictures(train))}_rot90.png'
    write(task, [*(f'p{n}_flip' for n in range(10)), *(f'q{n}' for n in range(20))])
    write(task, [Path(bridge).stem], classes=['a'])
    shutil.copy(Path('data', min(val)), Path('data', bridge))
    shutil.move('data', 'moved')
    for split in 'train', 'val':
        cfg[f'{split}_dataloader'].dataset.data_root = 'moved'
    more_train, more_val = sides(cfg)
    assert train < more_train and val < more_val
    assert pictures(more_train).isdisjoint(pictures(more_val))
    assert (
        len(more_train | more_val) == 2 * len(train | val) and bridge not in more_train | more_val
    )
    cli('new', 'moved', '--out', 'new.py')
    assert sides(read_config('new.py')) == [more_train, more_val]


@pytest.mark.parametrize('task', TASKS)
def test_a_config_of_the_first_release_keeps_its_split(task):
    write(task, map(str, range(10)))
    cli('new', 'data', '--out', 'new.py')
    cfg = read_config('new.py')
    for split in 'train', 'val':
        del cfg[f'{split}_dataloader'].dataset['drawn']
    # That release read neither these lists nor, in folders, these images.
    folder = 'a' if task == 'cls' else 'images'
    Path('data/train.txt').write_text(f'{folder}/0')
    Path('data/test.txt').write_text(f'{folder}/1')
    if task != 'det':
        write(task, map(str, range(10, 20)), '.gif')
    train, val = sides(cfg)
    assert val == RELEASED[task] and len(train) == 4 * len(val)


@pytest.mark.parametrize('task', TASKS)
def test_lists_give_the_split_and_an_entry_needs_a_file(task):
    write(task, [*(f'x/{n}' for n in range(8)), *(f'y/{n}' for n in range(4))])
    listed = [{p.relative_to('data') for p in Path('data').rglob(f'[abi]*/{f}/*')} for f in 'xy']
    for name, paths in zip(('train', 'test'), listed, strict=True):
        lines = ''.join(f'"C:/old/{path}"\r\n' for path in paths)
        Path(f'data/{name}.txt').write_text(lines.replace('/', '\\'), 'utf-8-sig')
    flags = ['--classes', 'a', 'b'] if task == 'cls' else []
    cli('new', 'data', '--out', 'new.py', *flags)
    assert sides(read_config('new.py')) == [set(map(str, paths)) for paths in listed]

    Path('data/test.txt').write_text('y/7')
    assert "lists 'y/7'" in cli_error('new', 'data', '--out', 'new.py', *flags)


@pytest.mark.parametrize('task', TASKS)
def test_a_loop_adds_nothing_and_a_latin_1_name_is_read(task, capsys):
    write(task, [*map(str, range(4)), os.fsdecode(b'caf\xe9')])
    Path('data', 'a' if task == 'cls' else 'images', 'loop').symlink_to('..')
    cli('new', 'data', '--out', 'new.py')
    cli('check', 'new.py')
    assert f'Read {10 if task == "cls" else 5} images' in capsys.readouterr().out


def test_new_and_check_report_a_copied_split(capsys):
    write('seg', [f'train/{n}' for n in range(4)])
    for folder in 'images', 'masks':
        shutil.copytree(f'data/{folder}/train', f'data/{folder}/val')
    assert_both_say('4 of the 4 validation images are equal in content to training', capsys)


def test_new_and_check_report_a_full_coco_file_beside_its_part(capsys):
    write('det', ['0', '1'])
    Path('data/labels.json').rename('data/val.json')
    write('det', ['2', '3', '4'])
    assert_both_say('2 of the 2 validation images are the same files as training', capsys)


def assert_both_say(sentence, capsys):
    for command in ('new', 'data', '--out', 'new.py'), ('check', 'new.py'):
        cli(*command)
        assert sentence in capsys.readouterr().out
