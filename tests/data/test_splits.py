"""A drawn split keeps twins together and stays as it was, and overlaps are reported."""

import os
import shutil
from collections import Counter
from itertools import product

import pytest

from rdnet_mm.data.overlaps import find_overlaps
from rdnet_mm.data.splits import FRESH, assign_splits, draw_split
from rdnet_mm.data.twins import equal_files, find_twins, groups
from rdnet_mm.errors import UserError
from tests.data.test_files import touch

CORNERS = list(product((0, 512, 1024, 1100), (0, 512, 700)))
CELLS = list(product(range(2), range(3)))
#: The names of one picture's twins. `{}` is its number.
TWINS = {
    'roboflow': [f'images/IMG_{{}}_jpg.rf.{n * 32}.jpg' for n in 'abc'],
    'windows': ['{}.jpg', '{} - Copy.jpg', '{} - Copy (2).jpg', '{} - Kopie.jpg', 'Copy of {}.jpg'],
    'macos': ['a{}.jpg', 'a{} copy.jpg', 'a{} copy 2.jpg', 'a{} (copy).jpg'],
    'browser': ['IMG_{}.jpg', 'IMG_{} (1).jpg', 'IMG_{}(2).jpg', 'IMG_{}_1.jpg', 'IMG_{}.png'],
    'copied series': ['cat ({}).jpg', 'cat ({}) - Copy.jpg', 'cat ({})_flip.jpg'],
    'augmented': ['x{}.png', 'x{}_aug3.png', 'x{}_flip.png', 'x{}_rot90_hflip.png', 'aug_x{}.png'],
    'no original': ['x{}_aug_0.png', 'x{}_aug_1.png', 'x{}_blur.png', 'x{}_flipLR.png'],
    'augmentor': ['cat/{}.jpg', f'cat/output/cat_original_{{}}.jpg_{"0" * 36}.jpg'],
    'folders': ['images/{}.png', 'aug/{}.png', 'images/aug/{}_1.png', 'images - Copy/{}.png'],
    'other folder': ['day1/{}.png', 'augmented/{}_flip.png'],
    'offsets': ['s{}.tif', 's{}_0_0_flip.png', *(f's{{}}_{x}_{y}.png' for x, y in CORNERS)],
    'boxes': [f'2_{{}}_{x}_{y}_{x + 512}_{y + 512}.png' for x, y in CORNERS],
    'spans': [f'P{{}}_{y}_{y + 896}_{x}_{x + 896}.png' for x, y in CORNERS],
    'offsets from 1': [f's{{}}_{x}_{y}.png' for x in (1, 641, 1281) for y in (1, 361)],
    'sparse': ['s{}_512_1024.png', 's{}_1024_1024.png', 's{}_2048_512.png'],
    'dota': [f'P{{}}__1024__{x}___{y}.png' for x, y in CORNERS],
    'x and y': [f'{n % 2}/p{{}}_x{x}_y{y}_class{n % 2}.png' for n, (x, y) in enumerate(CORNERS)],
    'qupath': [f's{{}} [x={x},y={y},w=512,h=512].png' for x, y in CORNERS],
    'rows': [f'scene{{}}_r{row}_c{column}.png' for row, column in CELLS],
    'full grids': [f'scene{{}}_{row}_{column}.png' for row, column in CELLS],
    'numbered tiles': [f'scene{{}}_tile_{n}.png' for n in range(6)],
    'folder of tiles': [f'area{{}}/tile_{n}.png' for n in range(6)],
    'folder of offsets': [f'area{{}}/{x}_{y}.png' for x, y in CORNERS],
    'folder per slide': [f'slide_{{}}/{n}.png' for n in range(6)],
}
ORDINARY = {
    'camera': [f'IMG_{n:04}.jpg' for n in range(100)],
    'phone': [f'IMG_2024010{day}_{hour}0000.jpg' for day in (1, 2) for hour in range(10, 24)],
    'short dates': [f'img_24010{day}_{hour}0000.jpg' for day in (1, 2) for hour in range(10, 24)],
    'dates': [f'2024-{month:02}-{day:02}.jpg' for month in (1, 2) for day in range(1, 29)],
    'renamed': ['cat.jpg', *(f'cat ({n}).jpg' for n in range(1, 501))],
    'classes': [f'{name}/{n}.jpg' for name in ('cat', 'dog', 'blur') for n in range(20)],
    'cases': [f'case{n}/images/0.png' for n in range(50)],
    'frames': [f'video_{video}_{30 * n}.jpg' for video in (1, 2) for n in range(20)],
    'cityscapes': [f'aachen/aachen_{n:06}_000019_leftImg8bit.png' for n in range(50)],
    'voc': [f'{year}_{n:06}.jpg' for year in (2007, 2008) for n in range(50)],
    'subjects': [f'face_{person}_{shot}.png' for person in range(9) for shot in range(5)],
    'words': [f'{w}_{n}.jpg' for w in ('leaf_blur', 'wheat_crop', 'carrot') for n in range(20)],
    'minutes': [
        f'01-02-{hour:02}-{minute:02}-00.jpg' for hour in range(9) for minute in (0, 20, 40)
    ],
    'sampled': [f'v{video}/frame_0_{100 * n}.png' for video in (1, 2) for n in range(20)],
    'cameras': [f'cam{c}_{v}_{n}.png' for c in (1, 2) for v in range(3) for n in range(30)],
    'disease': [f'Black_rot ({n}).jpg' for n in range(20)],
    'patches': [f'images/patch_{n}.png' for n in range(20)],
}


def grouped(names):
    twins = find_twins(names, names)
    found = groups(range(len(names)), twins.copies + twins.tiles)
    return sorted(sorted(names[i] for i in group) for group in found)


def families(kind, numbers=range(10)):
    return [[name.format(number) for name in TWINS[kind]] for number in numbers]


def flat(lists):
    return [name for names in lists for name in names]


@pytest.mark.parametrize('kind', TWINS)
def test_twins_by_name_stay_together(tmp_path, kind):
    pictures = families(kind)
    assert grouped(flat(pictures)) == sorted(map(sorted, pictures))
    val, left_out, _ = draw_split(tmp_path, touch(tmp_path, *flat(pictures)), 0, FRESH)
    shares = Counter(len(val.intersection(names)) / len(names) for names in pictures)
    assert shares == {0: 8, 1: 2} and not left_out


@pytest.mark.parametrize('kind', ORDINARY)
def test_ordinary_names_are_not_twins(kind):
    assert len(grouped(ORDINARY[kind])) == len(ORDINARY[kind])


def test_equal_files_are_found_by_all_their_bytes(tmp_path):
    blank = bytes(50_000)
    contents = [blank, b'1' + blank[1:], blank, blank[:-1] + b'1', b'small', b'other', b'small']
    for number, content in enumerate(contents):
        (tmp_path / f'{number}.tif').write_bytes(content)
    assert equal_files([f'{tmp_path}/{n}.tif' for n in range(8)]) == [[0, 2], [4, 6]]


@pytest.mark.parametrize('seed', range(4))
def test_equal_content_stays_together_under_any_name(tmp_path, seed):
    firsts = touch(tmp_path, *(f'{n}.png' for n in range(20)))
    seconds = [os.fsdecode(b'caf\xe9%d.png' % (n * 7)) for n in range(20)]
    for first, second in zip(firsts, seconds, strict=True):
        shutil.copy(tmp_path / first, tmp_path / second)
    val = draw_split(tmp_path, firsts + seconds, seed, FRESH).val
    assert len(val) == 8 and [name in val for name in firsts] == [name in val for name in seconds]


def test_each_class_gives_a_fifth_and_keeps_one_for_training(tmp_path):
    sizes = {'one': 1, 'two': 2, 'ten': 10, 'forty': 40}
    images = touch(tmp_path, *(f'{name}/{n}.png' for name in sizes for n in range(sizes[name])))
    draws = [
        draw_split(tmp_path, images, s, FRESH, [i[:-4].split('/')[0] for i in images])
        for s in range(8)
    ]
    for draw in draws:
        assert Counter(i.split('/')[0] for i in draw.val) == {'two': 1, 'ten': 2, 'forty': 8}
    assert len({frozenset(draw.val) for draw in draws}) == 8


@pytest.mark.parametrize('seed', range(8))
def test_of_two_groups_the_smaller_is_held_out(tmp_path, seed):
    small = touch(tmp_path, *(f'a_tile_{n}.png' for n in range(9)))
    large = touch(tmp_path, *(f'b_tile_{n}.png' for n in range(11)))
    assert draw_split(tmp_path, small + large, seed, FRESH).val == set(small)


def test_a_single_scene_gives_a_strip_and_that_is_reported(tmp_path):
    images = touch(tmp_path, *(f'map_x{x}_y{y}.png' for x in range(0, 1280, 256) for y in (0, 256)))
    val = draw_split(tmp_path, images, 0, FRESH).val
    assert val == {'map_x1024_y0.png', 'map_x1024_y256.png'}
    [overlap] = find_overlaps({'train': sorted(set(images) - val), 'val': val}, tmp_path)
    assert str(overlap).startswith('2 of the 2 validation images are tiles of the same scene')


def test_blank_tiles_do_not_join_their_scenes(tmp_path):
    scenes = families('rows')
    images = touch(tmp_path, *flat(scenes))
    for tiles in scenes:
        (tmp_path / tiles[0]).write_bytes(b'blank')
    val, left_out, _ = draw_split(tmp_path, images, 0, FRESH)
    held = [tiles for tiles in scenes if val.intersection(tiles)]
    assert len(held) == 2 and val == {tile for tiles in held for tile in tiles[1:]}
    assert [item.name for item in left_out] == [tiles[0] for tiles in held]


def test_adding_or_removing_files_moves_none(tmp_path):
    images = touch(tmp_path, *(f'{n}.png' for n in range(600)))
    val, _, record = draw_split(tmp_path, images[:30], 0, FRESH)
    for count in 31, 40, 100, 600:
        later = draw_split(tmp_path, images[:count], 0, record).val
        assert later.intersection(images[:count][:30]) == val.intersection(images[:30])
        assert val <= later
        val = later
    assert 90 < len(val) < 150
    assert draw_split(tmp_path, images[::3], 0, record).val == val.intersection(images[::3])


def test_a_record_holds_anywhere_in_any_order_and_is_short(tmp_path):
    images = [f'{n}.png' for n in range(5000)]
    first = draw_split(tmp_path, images, 0, FRESH)
    assert draw_split(tmp_path / 'moved', images[::-1], 0, first.record) == first
    assert draw_split(tmp_path, images[::-1], 0, FRESH) == first
    assert len(first.record) < 4 * len(images)
    assert draw_split(tmp_path, images, 1, first.record) == draw_split(tmp_path, images, 1, FRESH)
    assert draw_split(tmp_path, images[:4000], 0, FRESH).val == first.val.intersection(
        images[:4000]
    )
    with pytest.raises(UserError, match='is damaged'):
        draw_split(tmp_path, images, 0, first.record[:-8])


def test_a_new_twin_joins_its_side_and_a_twin_of_both_is_left_out(tmp_path):
    images = touch(tmp_path, *(f'old{n}.png' for n in range(20)))
    val, _, record = draw_split(tmp_path, images, 0, FRESH)
    train = sorted(set(images) - val)
    twins = {}
    for n, image in enumerate(images):
        twins[image] = [
            f'again{n}.png',
            *touch(tmp_path, f'old{n}_flip.png', f'again{n}_rot90.png'),
        ]
        shutil.copy(tmp_path / image, tmp_path / twins[image][0])
    bridge = train[0].replace('.png', ' - Copy.png')
    shutil.copy(tmp_path / min(val), tmp_path / bridge)

    everything = [*images, *flat(twins.values()), bridge]
    later = draw_split(tmp_path, everything, 0, record)
    assert later.val == val.union(*(twins[image] for image in val))
    assert [item.name for item in later.left_out] == [bridge]
    assert draw_split(tmp_path, everything, 0, later.record) == later


def test_a_file_added_later_keeps_its_side_when_its_twin_follows(tmp_path):
    old = touch(tmp_path, *(f'old{n}.png' for n in range(5)))
    record = draw_split(tmp_path, old, 0, FRESH).record
    added = touch(tmp_path, *(f'm{n}.png' for n in range(40)))
    before = draw_split(tmp_path, old + added, 0, record).val
    copies = [shutil.copy(tmp_path / name, tmp_path / f'a{name}').name for name in added]
    val, left_out, _ = draw_split(tmp_path, old + added + copies, 0, record)
    train = set(old + added + copies) - val - {item.name for item in left_out}
    assert not train & before and val - set(copies) <= before
    assert not find_overlaps({'train': train, 'val': val}, tmp_path)


def test_a_config_with_no_record_keeps_the_first_releases_draw(tmp_path):
    images = [*(f'images/{n}.png' for n in range(20)), 'images/cafe\u0301.png']
    assert draw_split(tmp_path, images, 3, None).val == {f'images/{n}.png' for n in (0, 1, 6, 7)}
    images = [*(f'cat/{n}.jpg' for n in range(12)), *(f'dog/{n}.jpg' for n in range(3))]
    val = draw_split(tmp_path, images, 0, None, [image[:3] for image in images]).val
    assert val == {'cat/10.jpg', 'cat/8.jpg', 'dog/0.jpg'}


def test_each_kind_of_overlap_is_counted_once(tmp_path):
    train = touch(tmp_path, 'train/a.png', 'train/b.png', 'train/c.png', 'train/s_x0_y0.png')
    val = touch(tmp_path, 'val/b.png', 'val/c_flip.png', 'val/s_x0_y64.png', 'val/e.png')
    test = touch(tmp_path, 'test/f.png')
    shutil.copy(tmp_path / 'train/b.png', tmp_path / 'val/b.png')
    shutil.copy(tmp_path / 'val/e.png', tmp_path / 'test/f.png')
    found = find_overlaps({'train': train, 'val': [train[0], *val], 'test': test}, tmp_path)
    assert [overlap[:4] for overlap in found] == [
        ('val', 'train', 'same', [('train/a.png', 'train/a.png')]),
        ('val', 'train', 'equal', [('val/b.png', 'train/b.png')]),
        ('val', 'train', 'copy', [('val/c_flip.png', 'train/c.png')]),
        ('val', 'train', 'tile', [('val/s_x0_y64.png', 'train/s_x0_y0.png')]),
        ('test', 'val', 'equal', [('test/f.png', 'val/e.png')]),
    ]
    assert '1 of the 5 validation images are equal in content to training' in str(found[1])


@pytest.mark.parametrize('name', ['{}.png', 'cat/IMG_{}.png', 'x{}_flip.png', 's_x0_y{}.png'])
def test_splits_that_number_their_own_images_do_not_overlap(tmp_path, name):
    splits = {
        split: touch(tmp_path, *(f'{split}2017/{name.format(n)}' for n in range(count)))
        for split, count in (('train', 8), ('val', 3))
    }
    assert find_overlaps({**splits, 'test': splits['val']}, tmp_path) == []


def test_equal_files_in_two_classes_are_named(tmp_path):
    images = touch(tmp_path, 'cat/1.png', 'cat/2.png', 'dog/1.png', 'dog/2.png')
    shutil.copy(tmp_path / 'cat/1.png', tmp_path / 'dog/2.png')
    [found] = find_overlaps({'train': images}, tmp_path, {image: image[:3] for image in images})
    assert found.pairs == [('dog/2.png', 'cat/1.png')]


def test_a_test_split_that_is_added_after_a_draw_moves_nothing(tmp_path):
    old, new = touch(tmp_path, *(f'{n}.png' for n in range(20))), touch(tmp_path, 'test/a.png')
    before = assign_splits(tmp_path, old, {}, 0, FRESH)
    after = assign_splits(tmp_path, old + new, {new[0]: 'test'}, 0, before.drawn)
    assert after.images == {**before.images, 'test': new} and after.source is None
    listed = assign_splits(tmp_path, old, dict.fromkeys(old[:3], 'test'), 0, before.drawn)
    assert listed.images == {'train': old[3:], 'val': old[:3]}
