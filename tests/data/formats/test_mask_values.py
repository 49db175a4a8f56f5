"""Masks of every pixel type and from labelling tools give the right classes, or a refusal."""

import tracemalloc
from functools import partial

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from rdnet_mm.data.formats.mask_classes import parse_value
from rdnet_mm.data.formats.mask_shapes import has_blended_edges
from rdnet_mm.data.formats.masks import read_labels, read_mask, summarise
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


def tiff(pixels, **options):
    return partial(tifffile.imwrite, data=pixels, **options)


def png_48(pixels):
    return lambda path: cv2.imwrite(str(path), pixels[..., ::-1].astype(np.uint16))


def no_data_tag(text):
    return dict(extratags=[(42113, 's', 0, text)])


def last_ignored(i, classes):
    return np.where(truth(i, classes) == classes - 1, 255, truth(i, classes))


RGB = np.uint8([[0, 0, 0], [0, 0, 200], [0, 128, 0], [128, 0, 0]])
COLOUR_MAP = np.pad(RGB[::-1].T.astype(np.uint16) * 257, ((0, 0), (0, 252)))
ENCODINGS = {
    'thirds': ('tif', lambda m: tiff((m / 3).astype('f4'))),
    'whole floats': ('tif', lambda m: tiff(m.astype('f8'))),
    'signed': ('tif', lambda m: tiff(m.astype('i1'))),
    'int64': ('tif', lambda m: tiff(m.astype('i8'), compression='zstd')),
    'big-endian': ('tif', lambda m: tiff(m.astype('>u2') * 300, byteorder='>')),
    'palette TIFF': ('tif', lambda m: tiff(m, colormap=COLOUR_MAP)),
    'planar': ('tif', lambda m: tiff(RGB.T[:, m], photometric='rgb', planarconfig='separate')),
    'turned TIFF': ('tif', lambda m: tiff(np.rot90(m), extratags=[(274, 'H', 1, 6)])),
    '48-bit numbers': ('png', lambda m: png_48(np.dstack([m] * 3))),
    '48-bit greys': ('png', lambda m: png_48(np.dstack([m] * 3).astype(int) * 1000)),
    '48-bit colours': ('png', lambda m: png_48(RGB[m].astype(int) * 257)),
    'GIF': ('gif', Image.fromarray),
    'grey GIF': ('gif', lambda m: Image.fromarray(m * 60)),
    'colour GIF': ('gif', lambda m: palette_png(m, RGB)),
    'lossless WebP': ('webp', lambda m: partial(Image.fromarray(m).save, lossless=True)),
}


@pytest.mark.parametrize('name', ENCODINGS)
def test_each_encoding_of_four_classes(name):
    suffix, encode = ENCODINGS[name]
    write(encode, classes=4, mask='masks/{}.' + suffix)
    assert len(assert_clean(4).classes) == 4


def test_a_gif_that_lacks_a_class_keeps_its_numbers():
    write(classes=4, mask='masks/{}.gif')
    save(Image.fromarray(truth(0, 2) * 3), 'masks/0.gif')
    found = assert_clean(4, lambda i, _: truth(i, 4) if i else truth(0, 2) * 3)
    assert found.classes == ['0', '1', '2', '3']


def test_the_8_bit_values_of_an_earlier_config_still_read_48_bit_masks():
    save(png_48(np.dstack([truth(0, 2)] * 3).astype(int) * 65535), 'mask.png')
    np.testing.assert_array_equal(read_labels(ROOT / 'mask.png', [0, 255], []), truth(0, 2))


@pytest.mark.parametrize(
    ('dtype', 'void', 'options', 'flag'),
    [
        ('i2', -9999, {}, None),
        ('i2', -9999, {}, '-9999'),
        ('i2', -32768, {}, None),
        ('i4', -1, {}, '-1'),
        ('f4', np.nan, {}, None),
        ('f4', np.nan, no_data_tag('nan'), 'NaN'),
        ('f4', np.finfo('f4').min, no_data_tag('-3.4028234663852886e+38'), None),
        ('u1', 15, no_data_tag('15'), None),
        ('i1', -1, no_data_tag('-1'), None),
    ],
)
def test_no_data_is_ignored(dtype, void, options, flag):
    def encode(m):
        return tiff(np.array([0, 1, 2, void], dtype)[m], **options)

    write(encode, classes=4, mask='masks/{}.tif')
    found = assert_clean(4, last_ignored, ignored=flag and [parse_value(flag)])
    assert found.classes == ['0', '1', '2']


def test_a_background_that_is_tagged_as_no_data_stays_a_class():
    write(lambda m: tiff(m, **no_data_tag('0')), mask='masks/{}.tif')
    assert '--ignore-label 0' in assert_clean().notes[-1]


def test_minus_one_is_asked_about():
    write(lambda m: tiff(m.astype('i2') - 1), mask='masks/{}.tif')
    with pytest.raises(UserError, match='Is -1 a class'):
        samples()
    assert assert_clean(ignored=[]).classes == ['-1', '0', '1']


def frames(m):
    return partial(Image.fromarray(m).save, save_all=True, append_images=[Image.fromarray(m + 1)])


@pytest.mark.parametrize(
    ('suffix', 'encode', 'message'),
    [
        ('webp', Image.fromarray, 'lossy WebP'),
        ('webp', lambda m: Image.fromarray(np.dstack([m] * 4)), 'lossy WebP'),
        ('tif', lambda m: tiff(m, compression='jpeg'), 'JPEG compression'),
        ('tif', frames, '2 pages'),
        ('gif', frames, 'several frames'),
        ('png', lambda m: png_48(np.eye(3)[m]), '3 different bands of uint16'),
    ],
)
def test_files_that_cannot_hold_labels_are_refused_by_name(suffix, encode, message):
    write(encode, mask='masks/{}.' + suffix)
    with pytest.raises(UserError, match=rf'masks/\d\.{suffix}.*{message}'):
        survey(ROOT, Hints())


def discs(i, rim=None):
    mask, rng = np.zeros((96, 96), np.uint8), np.random.default_rng(i)
    for label in 1, 2, 3:
        centre, radius = rng.integers(16, 80, 2).tolist(), int(rng.integers(10, 18))
        cv2.circle(mask, centre, radius, label, -1)
        if rim and label == rim + 1:
            cv2.circle(mask, centre, radius, rim, 1)
    return mask


def write_masks(masks):
    for i, mask in enumerate(masks):
        save(picture(i).resize(mask.shape[1::-1]), f'images/{i}.png')
        save(Image.fromarray(mask), f'masks/{i}.png')


@pytest.mark.parametrize('side', [67, 192])
@pytest.mark.parametrize(
    'values', [np.uint8([0, 1, 2, 3]), np.uint8([0, 1, 2, 5]), np.uint8([0, 3, 6, 9]), RGB]
)
def test_bilinear_masks_are_refused_and_nearest_ones_are_not(values, side):
    def resized(method):
        return [
            np.array(Image.fromarray(values[discs(i)]).resize((side, side), method))
            for i in range(5)
        ]

    write_masks(resized(Image.Resampling.BILINEAR))
    with pytest.raises(UserError, match='smoothed edges'):
        survey(ROOT, Hints())
    write_masks(resized(Image.Resampling.NEAREST))
    assert np.count_nonzero(survey(ROOT, Hints()).counts) == 4


@pytest.mark.parametrize('rim', [1, 2])
def test_a_thin_class_between_two_others_is_no_blend(rim):
    write_masks([discs(i, rim) for i in range(5)])
    assert survey(ROOT, Hints()).classes == ['0', '1', '2', '3']


def test_only_stated_values_vouch_for_smooth_edges():
    write_masks([cv2.resize(discs(i), (192, 192)) for i in range(5)])
    with pytest.raises(UserError, match='smoothed edges'):
        survey(ROOT, Hints(classes=list('abcd')))
    assert survey(ROOT, Hints(classes=['a=0', 'b=1', 'c=2', 'd=3'])).classes == list('abcd')


@pytest.mark.realdata
@pytest.mark.parametrize('masks', ['ade/*/annotations/*', 'camvid/*annot', 'labelme_voc/Seg*'])
def test_real_masks_are_told_from_their_resized_copies(real_data, masks):
    pixels = [read_mask(path).pixels for path in real_data.glob(f'{masks}/*.png')]
    assert pixels and not any(map(has_blended_edges, pixels))
    assert all(has_blended_edges(cv2.resize(mask, None, fx=1.5, fy=1.5)) for mask in pixels)


@pytest.mark.parametrize(('bom', 'end'), [('', '\n'), ('\ufeff', '\r\n\r\n')])
@pytest.mark.parametrize('encode', [lambda m: Image.fromarray(COLOURS[m]), palette_png])
def test_cvats_label_map_names_the_colours(encode, bom, end):
    write(encode, image='JPEGImages/{}.png', mask='SegmentationClass/{}.png')
    lines = '# label:color_rgb:parts:actions', 'wet road:128,0,0::', 'car:0,128,0:wheel:'
    text = bom + end.join([*lines, 'background:0,0,0::', 'absent:250,50,83::'])
    (ROOT / 'labelmap.txt').write_bytes(text.encode())
    found = assert_clean(3, lambda i, _: 2 - truth(i))
    assert found.classes == ['wet road', 'car', 'background', 'absent']
    assert survey(ROOT, Hints(ignored=['#000000'])).classes == ['wet road', 'car', 'absent']


@pytest.mark.parametrize(
    ('file', 'text'),
    [
        ('labelmap.txt', 'background:0,0,0::\ncar:250,50,83::\nbus:1,2,3::'),
        ('label_colors.txt', '0 0 0 background\n250 50 83\tcar\n1 2 3 bus'),
    ],
)
def test_cvats_label_map_names_numbers_by_its_order(file, text):
    write()
    (ROOT / file).write_text(text)
    assert assert_clean().classes == ['background', 'car', 'bus']


@pytest.mark.parametrize(
    'text',
    [
        'Pixel Value, Class\n0, background\n1, car\n7, "bus, red"\n',
        '\ufeffPixel Value;Class\r\n\r\n7;bus, red\r\n0;background\r\n1;car\r\n',
        'Class\tPixel Value\nbackground\t0\ncar\t1\nbus, red\t7',
    ],
)
def test_roboflows_table_names_the_values(text):
    for split in 'train', 'valid':
        names = dict(image=split + '/{}.jpg', mask=split + '/{}_mask.png')
        write(lambda m: Image.fromarray(np.uint8([0, 1, 7])[m]), **names)
        (ROOT / split / '_classes.csv').write_bytes(text.encode())
    assert assert_clean().classes == ['background', 'car', 'bus, red']
    (ROOT / 'valid/_classes.csv').write_text('Pixel Value, Class\n1, bus')
    with pytest.raises(UserError, match='different values'):
        survey(ROOT, Hints())


@pytest.mark.parametrize('kinds', ['labelIds', 'labelIds labelTrainIds', 'labelTrainIds'])
def test_cityscapes_gives_its_train_ids(kinds):
    from mmseg.datasets import CityscapesDataset

    # Void, road, parking (void too), person, bicycle.
    ids = dict(labelIds=np.uint8([1, 7, 9, 24, 33]), labelTrainIds=np.uint8([255, 0, 255, 11, 18]))
    for i, split in enumerate(['train', 'train', 'train', 'val', 'val', 'test']):
        name, mask = f'{split}/ulm/ulm_{i}', truth(i, 5) * (split != 'test')
        save(picture(i), f'leftImg8bit/{name}_leftImg8bit.png')
        for kind in 'color', 'instanceIds':
            save(picture(i), f'gtFine/{name}_gtFine_{kind}.png')
        for kind in kinds.split():
            save(Image.fromarray(ids[kind][mask]), f'gtFine/{name}_gtFine_{kind}.png')
    found = assert_clean(5, lambda i, _: ids['labelTrainIds'][truth(i, 5)])
    assert tuple(found.classes) == CityscapesDataset.METAINFO['classes']
    assert (found.layout, found.images) == ('Cityscapes', dict(train=3, val=2))
    assert len(found.left_out) + 2 * 5 == len(list(ROOT.rglob('*.png')))


def test_counts_and_regions_are_those_of_the_training_masks():
    mask = np.ones((40, 60), np.uint8)
    mask[2:7, 3:13], mask[20:23, 3:7], mask[30:, 40:] = 0, 0, 2
    for folder, labels in ('train', mask), ('val', 2 - mask):
        save(picture(0).resize((60, 40)), f'{folder}/0.png')
        save(Image.fromarray(labels), f'{folder}/0_mask.png')
    found = survey(ROOT, Hints())
    assert found.counts == [62, 2400 - 262, 200]
    assert found.object_sizes == {0: [(5, 10), (3, 4), (10, 20)]}


@pytest.mark.parametrize('encode', [Image.fromarray, palette_png])
def test_a_large_mask_is_read_in_little_more_memory_than_its_own(encode):
    mask = np.zeros((6000, 6000), np.uint8)
    mask[5000:, 100:300] = 2
    save(encode(mask), 'large.png', compress_level=1)
    tracemalloc.start()
    [summary] = summarise([ROOT / 'large.png'])
    labels = read_labels(ROOT / 'large.png', [2, 0], [])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * mask.nbytes
    assert {number: area for number, _, area in summary.entries} == {0: 35_800_000, 2: 200_000}
    assert np.array_equal(labels, mask == 0)
