"""The image reader, against the arrays that were written and against Pillow's viewer."""

import struct
from pathlib import Path

import cv2
import mmcv
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from rdnet_mm.compat import pillow_limit
from rdnet_mm.data.bands import Bands, check_photo, displayable
from rdnet_mm.data.images import image_size, read_image
from rdnet_mm.errors import UserError

pytestmark = pytest.mark.stack
rng = np.random.default_rng(0)
PHOTO = cv2.resize(rng.integers(256, size=(6, 8, 3), dtype='u1'), (40, 30))


def random(dtype, bands):
    if np.dtype(dtype).kind == 'f':
        return rng.normal(size=(30, 40, bands)).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (30, 40, bands), dtype)


@pytest.mark.parametrize('dtype', ['u1', 'u2', 'i2', 'i4', 'f4', 'f8'])
@pytest.mark.parametrize('bands', [1, 2, 3, 4, 5, 13])
@pytest.mark.parametrize(
    'layout',
    [
        dict(),  # as scikit-image saves it, which tags a fourth band as alpha
        dict(photometric='minisblack', planarconfig='contig', compression='lzw', metadata=None),
        dict(photometric='minisblack', planarconfig='separate', tile=(16, 16), byteorder='>'),
    ],
)
def test_a_tiff_gives_every_band_and_bit(dtype, bands, layout):
    pixels = random(dtype, bands)
    stored = np.moveaxis(pixels, 2, 0) if layout.get('planarconfig') == 'separate' else pixels
    layout = layout | ({'planarconfig': None} if bands == 1 else {})
    tifffile.imwrite('a.tif', stored.squeeze(), **layout)
    got = read_image(Path('a.tif'))
    assert got.dtype == pixels.dtype and np.array_equal(got, pixels)
    assert image_size(Path('a.tif')) == (30, 40)


@pytest.mark.parametrize('axis', [0, 2])
def test_a_square_patch_may_have_more_bands_than_rows(axis):
    pixels = random('u2', 200)[:, :30]
    tifffile.imwrite('a.tif', np.moveaxis(pixels, 2, axis))
    assert np.array_equal(read_image(Path('a.tif')), pixels)


@pytest.mark.parametrize('suffix', ['png', 'pnm', 'jp2'])
@pytest.mark.parametrize('bands', [1, 3])
def test_other_16_bit_files_keep_their_low_bits(suffix, bands):
    pixels = np.tile(random('u2', bands), (3, 3, 1))
    cv2.imwrite(f'a.{suffix}', pixels[..., ::-1], [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000])
    assert np.array_equal(read_image(Path(f'a.{suffix}')), pixels)


@pytest.mark.parametrize(
    ('suffix', 'mode'),
    [
        *((suffix, 'RGB') for suffix in ('jfif', 'gif', 'avif', 'jp2', 'webp', 'bmp')),
        *(('png', mode) for mode in ('1', 'L', 'LA', 'P', 'RGBA')),
        *(('tif', mode) for mode in ('1', 'L', 'LA', 'P', 'RGBA', 'CMYK')),
        ('jpg', 'CMYK'),
    ],
)
def test_a_photo_reads_as_a_viewer_shows_it(suffix, mode):
    path = Path(f'a.{suffix}')
    if path.suffix not in Image.registered_extensions():
        pytest.skip(f'this Pillow cannot write {suffix}')
    Image.fromarray(PHOTO).convert(mode).save(path)
    pixels = read_image(path)
    check_photo(pixels, path)
    shown = np.array(Image.open(path).convert('RGB')).astype(int)
    assert abs(displayable(pixels) - shown).max() <= (2 if mode == 'CMYK' else 0)


@pytest.mark.parametrize('suffix', ['jpg', 'png', 'webp', 'bmp', 'tif'])
def test_a_photo_has_the_pixels_that_stock_reads(suffix):
    Image.fromarray(PHOTO).save(f'a.{suffix}')
    assert np.array_equal(read_image(Path(f'a.{suffix}'))[..., ::-1], mmcv.imread(f'a.{suffix}'))


ORIENTATION_AS_TEXT = struct.pack('<IHHHI4sI', 8, 1, 274, 2, 2, b'1', 0)


@pytest.mark.parametrize(
    ('suffix', 'metadata'),
    [
        ('jpg', dict(exif=b'Exif\0\0not a header')),
        ('png', dict(exif=b'Exif\0\0not a header')),
        ('jpg', dict(exif=b'Exif\0\0II*\0')),
        ('jpg', dict(exif=b'Exif\0\0II*\0' + ORIENTATION_AS_TEXT)),
        ('jpg', dict(xmp=b'<rdf:Description tiff:Orientation="6"/>')),
        ('png', dict(icc_profile=bytes(2**21))),
    ],
)
def test_odd_metadata_changes_no_pixel_that_stock_reads(suffix, metadata):
    pillow_limit.patch()
    Image.fromarray(PHOTO).save(path := Path(f'a.{suffix}'), dpi=(72, 72), **metadata)
    assert np.array_equal(read_image(path)[..., ::-1], mmcv.imread(path))
    assert image_size(path) == (30, 40)


@pytest.mark.parametrize('model', ['separated', 'palette'])
def test_alpha_is_not_confused_with_the_blue_of_a_converted_tiff(model):
    pixels, opaque = PHOTO.copy(), np.full((30, 40), 255, 'u1')
    pixels[..., 2] = 255
    if model == 'separated':
        stored = np.dstack([~pixels, 0 * opaque, opaque])
        tifffile.imwrite('a.tif', stored, photometric=model, extrasamples=['unassalpha'])
    else:
        indexed = Image.fromarray(pixels).quantize()
        indexed.convert('PA').save('a.tif')
        pixels = np.array(indexed.convert('RGB'))
    assert np.array_equal(read_image(Path('a.tif')), pixels)


@pytest.mark.parametrize('orientation', range(1, 9))
@pytest.mark.parametrize('suffix', ['png', 'tif'])
def test_an_orientation_tag_is_applied_once(suffix, orientation):
    exif, path = Image.Exif(), Path(f'a.{suffix}')
    exif[274] = orientation
    Image.fromarray(PHOTO).save('a.png', exif=exif)
    tifffile.imwrite('a.tif', PHOTO, extratags=[(274, 'H', 1, orientation)])
    shown = np.array(ImageOps.exif_transpose(Image.open('a.png')))
    assert np.array_equal(read_image(path), shown) and image_size(path) == shown.shape[:2]
    assert np.array_equal(read_image(path, ignore_exif=True), PHOTO)


@pytest.mark.parametrize('suffix', ['png', 'tif', 'webp', 'gif'])
@pytest.mark.parametrize('ink', [0, 255])
def test_ink_on_a_transparent_ground_shows(suffix, ink):
    pixels = np.full((30, 40, 4), ink, 'u1')
    pixels[..., 3] = 0
    pixels[10:20, 5:9, 3] = 255
    Image.fromarray(pixels).save(f'a.{suffix}', lossless=True, exact=True)
    expected = np.where(pixels[..., 3:] > 0, ink, 255 - ink).repeat(3, axis=2)
    assert np.array_equal(read_image(Path(f'a.{suffix}')), expected)


def test_a_cut_out_keeps_its_stored_colours():
    alpha = np.zeros((30, 40), 'u1')
    alpha[5:25, 5:25] = 255
    Image.fromarray(np.dstack([PHOTO, alpha])).save('a.png')
    assert np.array_equal(read_image(Path('a.png')), PHOTO)
    assert np.array_equal(read_image(Path('a.png'), bands=4)[..., 3], alpha)


def test_a_cut_out_with_shadows_keeps_its_black_ground_as_in_stock():
    pixels = np.zeros((30, 40, 4), 'u1')
    pixels[5:25, 5:25] = 150, 90, 60, 255
    pixels[5:10, 5:25, :3] = rng.integers(1, 12, (5, 20, 3))
    Image.fromarray(pixels).save('a.png')
    assert np.array_equal(read_image(Path('a.png'))[..., ::-1], mmcv.imread('a.png'))


@pytest.mark.parametrize('suffix', ['tif', 'gif'])
def test_several_pages_are_refused_by_name(suffix):
    first, *rest = (Image.fromarray(PHOTO[..., i]) for i in range(3))
    first.save(f'a.{suffix}', save_all=True, append_images=rest)
    with pytest.raises(UserError, match=rf'a\.{suffix} holds 3 '):
        read_image(Path(f'a.{suffix}'))


def test_overviews_are_not_pages():
    with tifffile.TiffWriter('a.tif') as file:
        file.write(PHOTO, metadata=None)
        file.write(PHOTO[::2, ::2], subfiletype=1, metadata=None)
    assert np.array_equal(read_image(Path('a.tif')), PHOTO)


@pytest.mark.parametrize('suffix', ['tif', 'png', 'webp'])
def test_a_cut_file_is_named(suffix):
    path = Path(f'a.{suffix}')
    Image.fromarray(PHOTO).save(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(UserError, match=rf'a\.{suffix}'):
        read_image(path)


def test_a_photo_config_takes_16_bits_only_over_their_whole_range():
    check_photo(random('u2', 3), 'whole.png')
    check_photo((PHOTO // 32).astype('u2') * 257, 'dark.png')  # it has no low bits to lose
    narrow = (random('u2', 1) >> 4).astype('u2')
    narrow[0, 0] = 65535  # a hot pixel
    with pytest.raises(UserError, match=r'ct\.png .* would flatten'):
        check_photo(np.vstack([narrow, *[narrow[1:]] * 3]), 'ct.png')


def test_bands_refuse_another_scale_and_fill_in_missing_pixels():
    bands = Bands(2, 'float32', (0, 3000), no_data=[-9999], fill=(700, 800))
    pixels = np.array([[[1000, np.nan], [-9999, 2000], [-3.4e38, np.inf]]], 'f4')
    bands.check(pixels, 'a.tif')
    assert bands.convert(pixels).tolist() == [[[1000, 800], [700, 2000], [700, 800]]]
    for other in rng.random((4, 4, 2), 'f4'), 1e6 + random('f4', 2), random('u1', 2), PHOTO / 1:
        with pytest.raises(UserError, match=r'b\.tif has'):
            bands.check(other, 'b.tif')


def test_a_tile_with_little_contrast_is_on_the_same_scale():
    plain, sea = 500 + rng.random((8, 8, 1), 'f4'), rng.random((8, 8, 1), 'f4') / 20
    Bands(1, 'float32', (0, 3000), fill=[800]).check(plain, 'heights.tif')
    Bands(1, 'float32', (0, 5000), fill=[0.2]).check(sea, 'radar.tif')
    with pytest.raises(UserError, match='is for values from 0 to 255'):
        Bands(1, 'float32', (0, 255), fill=[120]).check(plain - 500, 'fractions.tif')


def test_a_border_of_missing_pixels_does_not_flatten_a_picture():
    pixels = np.full((30, 40, 1), 1000, 'u2')
    pixels[:10], pixels[-5:] = 1100, 65535
    assert displayable(pixels)[[0, 15], 0, 0].tolist() == [255, 0]
    for image in pixels, PHOTO[..., :1]:
        assert np.array_equal(displayable(image, slice(2, 8)), displayable(image)[2:8])


@pytest.mark.parametrize('band', range(5))
def test_every_band_shows_in_a_picture(band):
    pixels = np.full((30, 40, 5), 1000, 'f4')
    pixels[:10, :, band] += 3
    pixels[-1, -1] = np.nan
    pixels[-1, 0] = -9999
    picture = displayable(pixels).astype(int)
    assert (picture[0, 0] - picture[15, 0]).max() >= 127
