"""Masks as people save them give the labels of the clean ones, through the real data set."""

import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rdnet_mm.data.survey import Hints, survey
from rdnet_mm.errors import UserError
from tests.data.formats.mask_files import (
    COLOURS,
    ROOT,
    assert_clean,
    palette_png,
    picture,
    samples,
    save,
    truth,
    write,
)

pytestmark = pytest.mark.stack


def renumbered(labels):
    order = np.roll(np.arange(3), int(labels.sum()))
    return palette_png(order[labels].astype(np.uint8), COLOURS[order.argsort()])


@pytest.mark.parametrize(
    'encode',
    [
        Image.fromarray,
        palette_png,
        renumbered,
        lambda m: Image.fromarray(COLOURS[m]),
        lambda m: Image.fromarray(COLOURS[m]).convert('RGBA'),
        lambda m: Image.fromarray(m).convert('RGB'),
        lambda m: Image.fromarray(m).convert('LA'),
        lambda m: Image.fromarray(m * 100),
        lambda m: Image.fromarray(m.astype(np.uint16)),
        lambda m: Image.fromarray(m.astype(np.uint16) * 512),
        lambda m: Image.fromarray(m + 1),
        lambda m: palette_png(m) if m.sum() % 2 else Image.fromarray(m),
    ],
)
def test_each_encoding_of_three_classes(encode):
    write(encode)
    assert len(assert_clean().classes) == 3


@pytest.mark.parametrize(
    'encode',
    [
        lambda m: Image.fromarray(m * 255),
        lambda m: Image.fromarray(m.astype(bool)),
        lambda m: Image.fromarray(m * 255).convert('RGB'),
        lambda m: Image.fromarray(m.astype(np.uint16) * 65535),
        lambda m: (
            palette_png(m, np.uint8([0, 0, 0, 255, 255, 255]))
            if m.sum() % 2
            else Image.fromarray(m * 255)
        ),
    ],
)
@pytest.mark.parametrize('names', [None, ['road', 'crack']])
def test_white_is_a_class_in_a_binary_mask(encode, names):
    write(encode, classes=2)
    assert len(assert_clean(2, classes=names).classes) == 2


@pytest.mark.parametrize(('void', 'ignored'), [(255, None), (11, [11])])
def test_a_void_label_is_ignored_and_0_is_a_class(void, ignored):
    write(lambda m: Image.fromarray(np.where(m == 2, void, m).astype(np.uint8)))
    found = assert_clean(3, lambda i, _: np.where(truth(i) == 2, 255, truth(i)), ignored=ignored)
    assert found.classes == ['0', '1']


def test_ignoring_0_moves_the_classes_down():
    write()
    assert_clean(3, lambda i, _: truth(i) - 1, ignored=[0], classes=['a', 'b'])


def test_colours_are_named_by_value():
    write(lambda m: Image.fromarray(COLOURS[m]))
    with pytest.raises(UserError, match='NAME=#rrggbb'):
        samples(classes=['a', 'b', 'c'])
    assert_clean(3, lambda i, _: 2 - truth(i), classes=['a=#800000', 'b=#008000', 'c=#000000'])


def test_names_come_from_labelmes_file():
    write(palette_png, mask='SegmentationClass/{}.png', image='JPEGImages/{}.jpg')
    save(picture(0), 'SegmentationClassVisualization/0.jpg')
    (ROOT / 'class_names.txt').write_bytes(
        '__ignore__\r\nsky\r\nforêt\r\nsea\r\nice\r\n'.encode('utf-8-sig')
    )
    assert assert_clean().classes == ['sky', 'forêt', 'sea', 'ice']


@pytest.mark.parametrize(
    ('image', 'mask'),
    [
        ('{}.jpg', '{}_mask.png'),
        ('photos/{}.JPG', 'GT/{}.PNG'),
        ('img/img_{}.jpeg', 'labels/label_{}.tif'),
        ('images/a b é {}.bmp', unicodedata.normalize('NFD', 'annotations/a b é {}.png')),
        ('case.{0}.x/image{0}.png', 'case.{0}.x/image{0}_seg.png'),
    ],
)
def test_each_naming_pairs_up(image, mask):
    write(image=image, mask=mask)
    for junk in '.DS_Store', '._0.jpg', '__MACOSX/images/0.jpg':
        (ROOT / junk).parent.mkdir(parents=True, exist_ok=True)
        (ROOT / junk).write_bytes(b'junk')
    assert_clean()


@pytest.mark.parametrize(
    ('image', 'mask'),
    [('{s}/{i}.png', '{s}annot/{i}.png'), ('images/{s}/{i}.png', 'masks/{s}/{i}.png')],
)
def test_splits_are_found_though_they_reuse_names(image, mask):
    for split, count in ('train', 3), ('val', 2):
        for i in range(count):
            save(picture(i), image.format(s=split, i=i))
            save(Image.fromarray(truth(i)), mask.format(s=split, i=i))
    save(picture(0), image.format(s='test', i=0))
    found = assert_clean(count=3)
    assert (found.images, found.val_source) == (dict(train=3, val=2), 'val')


def test_split_lists_are_followed():
    write()
    (ROOT / 'train.txt').write_text('0\n1\n')
    (ROOT / 'val.txt').write_text('2\n3\n')
    assert assert_clean(count=4).images == dict(train=2, val=2)


@pytest.mark.parametrize('mode', ['L', 'RGBA', 'P', 'I;16'])
def test_grey_and_alpha_images_give_the_same_pixels(mode):
    write()
    grey = np.array(picture(0))[..., 0]
    indexed = Image.fromarray(255 - grey)  # `quantize` may merge close shades
    indexed.putpalette(np.arange(255, -1, -1, dtype=np.uint8).repeat(3).tobytes())
    changed = {'I;16': Image.fromarray(grey.astype(np.uint16) * 257), 'P': indexed}
    save(changed.get(mode) or picture(0).convert(mode), 'images/0.png')
    np.testing.assert_array_equal(samples()[1][0]['img'], np.array(picture(0)))


def test_exif_rotation_is_applied_or_else_named():
    write(image='images/{}.jpg')
    exif = Image.Exif()
    exif[0x0112] = 6
    save(picture(0).rotate(90, expand=True), 'images/0.jpg', exif=exif, quality=100)
    assert_clean()
    np.testing.assert_allclose(samples()[1][0]['img'], np.array(picture(0)), atol=3)

    save(picture(0), 'images/0.jpg', exif=exif)
    with pytest.raises(UserError, match=r'0\.jpg is 6×10.*--ignore-exif'):
        samples()
    assert_clean(ignore_exif=True)


def test_a_missing_mask_is_named_and_can_be_skipped():
    write()
    (ROOT / 'masks/4.png').unlink()
    with pytest.raises(UserError, match=r'no mask for images/4\.png.*--skip-unlabelled'):
        samples()
    assert_clean(count=4, skip_unlabelled=True)


@pytest.mark.parametrize(
    ('mask', 'hints', 'message'),
    [
        (truth(0) + 5, dict(classes=['a', 'b', 'c']), r'masks/0\.png holds 5.*--ignore-label 5'),
        (truth(0).repeat(2, 0), {}, r'is 10×6, but masks/0\.png is 10×12'),
        (np.uint8([0, 128, 255])[truth(0)], {}, 'Is 255 a class'),
    ],
)
def test_an_ambiguous_mask_is_named(mask, hints, message):
    write()
    save(Image.fromarray(mask), 'masks/0.png')
    with pytest.raises(UserError, match=message):
        samples(**hints)


def test_jpeg_masks_are_refused():
    write(mask='masks/{}.jpg')
    with pytest.raises(UserError, match='JPEG'):
        samples()


def test_the_seeded_split_is_the_same_wherever_the_folder_is():
    write()
    before = samples()[0]
    shutil.move(ROOT, 'elsewhere')
    assert survey(Path('elsewhere'), Hints()) == before
    assert before.images == dict(train=4, val=1)


def name_classes(*names):
    (ROOT / 'classes.txt').write_text('\n'.join(names))


def test_ignoring_a_listed_value_shifts_no_name():
    write(classes=4)
    name_classes('_background_', 'cat', 'dog', 'cow', 'absent')
    found = survey(ROOT, Hints(ignored=[0]))
    assert found.classes == ['cat', 'dog', 'cow', 'absent']
    assert found.arguments['train']['mask_values'] == [1, 2, 3, 4]
    name_classes('cat', 'dog', 'cow')
    assert survey(ROOT, Hints(ignored=[0])).arguments['train']['mask_values'] == [1, 2, 3]
    name_classes('cat', 'dog', 'cow', 'absent')
    with pytest.raises(UserError, match="Is 'cat' the ignored value 0"):
        survey(ROOT, Hints(ignored=[0]))


@pytest.mark.parametrize(
    ('encode', 'names', 'message'),
    [
        (lambda m: np.uint8([0, 1, 7])[m], 'bg cat dog', 'holds 7, which is none'),
        (lambda m: m, 'cat dog', '--classes background'),
        (lambda m: (m > 0) * np.uint8(255), 'bg cat dog', 'Is 255 a class'),
        (lambda m: (m > 0) * np.uint8(255 if m.sum() % 2 else 1), '', 'Is 255 a class'),
    ],
)
def test_values_that_do_not_fit_the_names_are_asked_about(encode, names, message):
    write(lambda labels: Image.fromarray(encode(labels)))
    name_classes(*names.split())
    with pytest.raises(UserError, match=message):
        survey(ROOT, Hints())


@pytest.mark.parametrize(
    ('image', 'mask'),
    [
        ('leftImg8bit/a/{}_leftImg8bit.png', 'gtFine/a/{}_gtFine_labelIds.png'),
        ('Input/ISIC_{}.png', 'GroundTruth/ISIC_{}_segmentation.png'),
        ('images/eye{}_L.png', 'masks/eye{}_L_mask.png'),
    ],
)
def test_names_as_public_data_sets_have_them(image, mask):
    write(image=image, mask=mask)
    assert_clean()


def test_masks_that_pair_with_nothing_are_not_a_class():
    write(mask='masks/other{}.png')
    with pytest.raises(UserError, match='looks like a mask'):
        survey(ROOT, Hints())


@pytest.mark.parametrize(
    'folders', [('TrainDataset', 'TestDataset'), ('train_data/train', 'train_data/val')]
)
def test_held_out_images_stay_out_of_training(folders):
    for folder in folders:
        write(image=folder + '/images/{}.png', mask=folder + '/masks/{}.png')
    assert survey(ROOT, Hints()).images == dict(train=5, val=5)


def test_split_lists_may_hold_file_names():
    write()
    (ROOT / 'train.txt').write_text('0.png\nimages/1.png\n2\n')
    (ROOT / 'val.txt').write_text('3.png\n4.png')
    assert survey(ROOT, Hints()).images == dict(train=3, val=2)
    (ROOT / 'val.txt').write_text('3.png', 'utf-16')
    with pytest.raises(UserError, match='not UTF-8'):
        survey(ROOT, Hints())


def test_a_mask_with_damaged_exif_counts_as_upright():
    write()
    save(Image.fromarray(truth(0)), 'masks/0.png', exif=b'Exif\0\0not a header')
    assert_clean()
