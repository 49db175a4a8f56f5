"""What a `Predictor` takes and gives, for images in memory and for videos."""

import io
import json
import os
import struct
import weakref
from fractions import Fraction
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
import torch
from mmseg.visualization import SegLocalVisualizer
from PIL import Image
from pycocotools.coco import COCO

from rdnet_mm.data.videos import read_frames
from rdnet_mm.engine import network, predictor
from rdnet_mm.engine.predictor import Predictor
from rdnet_mm.errors import UserError
from tests.helpers import cli, cli_error
from tests.oracle import NAMES, Oracle

FILE = 'data/images/test/0.png'


def oracle_predictor(kind='MaskFolderDataset', **options):
    return Predictor(Oracle.on(kind).config, 'oracle.pth', **options)


def truth():
    return np.array(Image.open('data/masks/test/0.png'))


def test_an_image_gives_one_result_in_every_form():
    predict, image = oracle_predictor(batch_size=3), Image.open(FILE)
    array, exif = np.array(image), Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save('turned.png', exif=exif)
    forms = [
        image.convert('RGBA'),
        image.quantize(),
        image.convert('CMYK'),
        Image.open('turned.png'),
    ]
    views = array[..., ::-1].copy()[..., ::-1], array * np.uint16(257)
    results = list(predict(array, [Path(FILE), image], forms, iter(views), np.stack([array] * 2)))
    assert [result.path for result in results] == [None, Path(FILE).absolute(), *[None] * 9]
    for result in results:
        assert np.array_equal(result.labels.pixels, truth()) and result.image.shape == array.shape


def test_a_file_that_is_listed_twice_gives_two_results():
    files = [Path(name).absolute() for name in (FILE, 'data/images/test/1.png', FILE)]
    assert [result.path for result in oracle_predictor()(files)] == files


def test_a_camera_may_fill_one_array_with_every_frame():
    def camera():
        frame = np.zeros((20, 30, 3), np.uint8)
        for row in range(8):
            frame[row, :, 0] = 255
            yield frame

    for rows, result in enumerate(list(oracle_predictor(batch_size=4)(camera())), 1):
        assert result.labels.pixels.sum() == result.pixels.sum() / 255 == 30 * rows


def test_an_array_that_is_not_a_photo_is_refused_with_the_fix():
    predict, array = oracle_predictor(), np.array(Image.open(FILE))
    for wrong, fix in (
        (array.transpose(2, 0, 1), r'transpose\(1, 2, 0\)'),
        (array / 255, r'array \* 255'),
        (array - 128.0, 'normalised'),
        (array.astype(int), "`array.astype\\('uint8'\\)"),
        (array[..., [0, 1, 2, 2]], '4 bands'),
        (array[:0], 'shape'),
        (torch.from_numpy(array), 'Tensor'),
    ):
        with pytest.raises(UserError, match=fix):
            list(predict(wrong))


def test_three_tasks_take_turns_in_one_process(monkeypatch):
    streams = []
    for kind in 'MaskFolderDataset', 'CocoFileDataset', 'ClassFolderDataset':
        Path(kind).mkdir()
        monkeypatch.chdir(kind)
        image = np.zeros((20, 30, 3), np.uint8)
        image[2:, 5:, 1] = 255
        streams.append(oracle_predictor(kind, probabilities=True)([image] * 2))
    for seg, det, cls in zip(*streams, strict=True):
        assert np.array_equal(seg.labels.pixels, 2 * (image[..., 1] > 0))
        assert det.labels.boxes.tolist() == [[5, 2, 30, 20]]
        assert cls.classes[cls.labels.classes[0]] == 'green'
        logits = torch.tensor([2.0, 0, 4, 0]), torch.tensor([0, 4 * 0.75, 0])
        np.testing.assert_allclose(seg.labels.probabilities[:, 9, 9], logits[0].softmax(0), 1e-5)
        np.testing.assert_allclose(cls.labels.probabilities, logits[1].softmax(0), 1e-5)


@pytest.mark.parametrize('scale', [None, 'native'])
def test_a_head_with_one_channel_uses_its_threshold(scale):
    oracle = Oracle.on('MaskFolderDataset')
    loss = dict(type='CrossEntropyLoss', use_sigmoid=True)
    oracle.cfg.model.decode_head.update(
        num_classes=2, out_channels=1, threshold=0.7, loss_decode=loss
    )
    state = {'weight': torch.tensor([4.0, 0, 0]).view(1, 3, 1, 1), 'bias': torch.tensor([-2.0])}
    torch.save({f'decode_head.conv_seg.{name}': value for name, value in state.items()}, 'one.pth')
    image = np.tile(np.arange(256, dtype=np.uint8), (70, 1))
    (result,) = Predictor(oracle.config, 'one.pth', scale=scale, probabilities=True)(image)
    expected = 1 / (1 + np.exp(2 - 4.0 * image / 255))
    np.testing.assert_allclose(result.labels.probabilities, [1 - expected, expected], 1e-5)
    assert np.array_equal(result.labels.pixels, expected > 0.7)


def band_oracle():
    """It takes one band of 12 bits, and finds the class `red` where that is bright."""
    oracle = Oracle.on('MaskFolderDataset')
    oracle.cfg.model.data_preprocessor.update(mean=[1000], std=[40], bgr_to_rgb=False)
    oracle.cfg.model.decode_head.update(in_channels=1, channels=1)
    for dataset in oracle.datasets():
        dataset.pipeline[0] = dict(type='LoadImage', bands=1, dtype='uint16')
    saved = torch.load('oracle.pth')
    state = saved['state_dict']
    state['decode_head.conv_seg.weight'] = state['decode_head.conv_seg.weight'][:, :1]
    torch.save(saved, 'oracle.pth')
    for file in Path('data/images').rglob('*.png'):
        Image.fromarray(1000 + 40 * (np.array(Image.open(file))[..., 0] > 0).astype('u2')).save(
            file
        )
    return oracle


def test_a_16_bit_image_of_one_band_is_drawn_whole_and_with_its_contrast(monkeypatch):
    oracle = band_oracle()
    tifffile.imwrite('deep.tif', 1000 + 40 * np.tri(300, 400, dtype='u2'))
    predict = Predictor(oracle.config, 'oracle.pth')
    (result,) = predict('deep.tif')
    assert np.array_equal(result.labels.pixels, np.tri(300, 400))
    assert np.array_equal(result.image, 255 * np.tri(300, 400)[..., None].repeat(3, 2))
    shown = Image.open(io.BytesIO(result._repr_png_()))
    assert shown.width == 400 and 300 < shown.height < 350
    with pytest.raises(UserError, match='3 bands of uint8'):
        list(predict(np.eye(3, dtype=np.uint8)[None].repeat(9, 0)))
    shown = []
    monkeypatch.setattr(
        SegLocalVisualizer, 'add_datasample', lambda _, **given: shown.append(given)
    )
    oracle.run('--show')
    assert len(shown) == 3 and all(given['show'] for given in shown)
    for given in shown:
        mask = np.array(Image.open(f'data/masks/test/{given["name"]}'))
        assert np.array_equal(given['image'][..., 0], 255 * (mask == 1))


def test_a_huge_image_of_bands_is_resized_in_strips_to_the_same_result(monkeypatch):
    oracle = band_oracle()
    resize = dict(type='Resize', scale=(50, 40), keep_ratio=True)
    oracle.cfg.test_dataloader.dataset.pipeline.insert(1, resize)
    image = np.random.default_rng(0).integers(1000, 1040, (173, 211), np.uint16)
    predict = Predictor(oracle.config, 'oracle.pth', probabilities=True)
    (whole,) = predict(image)
    monkeypatch.setattr(network, 'CONVERT_LIMIT', 0)
    (strips,) = predict(image)
    np.testing.assert_allclose(strips.labels.probabilities, whole.labels.probabilities, atol=1e-4)


def test_large_images_are_in_memory_one_at_a_time(monkeypatch):
    monkeypatch.setattr(predictor, 'LARGE_IMAGE', 0)
    predict, held, alive = oracle_predictor(batch_size=4), [], []
    read = predict.network.reader.read

    def counting(path):
        alive.append(sum(reference() is not None for reference in held))
        held.append(weakref.ref(pixels := read(path)))
        return pixels

    predict.network.reader.read = counting
    assert (
        len(list(predictor.map_ahead(lambda result: result.path, predict('data/images/test')))) == 3
    )
    assert alive == [0, 0, 0]


def test_a_latin_1_name_and_a_side_too_long_for_jpeg():
    config = Oracle.on('CocoFileDataset').config
    name = os.fsdecode(b'caf\xe9')
    Path(name).mkdir()
    Image.new('RGB', (66_000, 2), 'red').save(f'{name}/{name}.png')
    cli('predict', config, 'oracle.pth', name, '--out', f'{name} out')
    (entry,) = json.loads(Path(f'{name} out/results.json').read_text())
    assert entry['bbox'] == [0, 0, 66_000, 2] and Path(entry['file_name']).is_file()
    assert Image.open(f'{name} out/overlays/{name}.png').width == 66_000


def write_video(name, ticks, shape=(301, 403), rate=Fraction(30_000, 1001)):
    """A red box that moves right, with a frame at each of `ticks`."""
    av = pytest.importorskip('av')
    with av.open(name, 'w', options={'movflags': 'faststart'}) as video:
        stream = video.add_stream('png' if name.endswith('mov') else 'ffv1', rate)
        stream.pix_fmt = 'rgb24' if name.endswith('mov') else 'bgr0'
        stream.height, stream.width = shape
        for number, tick in enumerate(ticks):
            pixels = np.zeros((*shape, 3), np.uint8)
            pixels[10:30, number : number + 40, 0] = 255
            frame = av.VideoFrame.from_ndarray(pixels, 'rgb24')
            frame.pts, frame.time_base = tick, 1 / Fraction(rate)
            video.mux(stream.encode(frame))
        video.mux(stream.encode(None))


def frame_results(name):
    return list(map(json.loads, Path(f'out/frame_results/{name}.jsonl').read_text().splitlines()))


def played(path):
    """(seconds, BGR pixels) for each frame, from OpenCV's own FFmpeg."""
    capture, frames = cv2.VideoCapture(path), []
    while (pixels := capture.read()[1]) is not None:
        frames.append((capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, pixels))
    return frames


@pytest.mark.parametrize('ticks', [range(5), (0, 1, 2, 9, 10)], ids=['steady', 'with a pause'])
def test_a_video_gives_a_video_and_each_frames_results(ticks):
    write_video('clip.mov', ticks)
    cli('predict', Oracle.on('CocoFileDataset').config, 'oracle.pth', 'clip.mov', '--out', 'out')
    lines, times = frame_results('clip'), [tick * 1.001 / 30 for tick in ticks]
    assert [line['results'][0]['bbox'] for line in lines] == [[x, 10, 40, 20] for x in range(5)]
    assert [line['time'] for line in lines] == pytest.approx(times, abs=1e-4)
    frames = played('out/overlays/clip.mp4')
    assert [time for time, _ in frames] == pytest.approx(times, abs=1e-4)
    assert frames[0][1].shape == (302, 404, 3)
    np.testing.assert_allclose(frames[0][1][20, 20], (0, 0, 255), atol=12)


@pytest.mark.parametrize('suffix', ['avi', 'asf', 'mp4', 'ts', 'h264'])
def test_b_frames_have_their_times_in_every_container(suffix):
    av = pytest.importorskip('av')
    with av.open(f'clip.{suffix}', 'w') as video:
        stream = video.add_stream('h264', 25, {'x264-params': 'bframes=3:b-adapt=0:scenecut=0'})
        for level in range(0, 240, 20):
            pixels = np.full((48, 64, 3), level, np.uint8)
            video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, 'rgb24')))
        video.mux(stream.encode(None))
    times, frames = zip(*read_frames(Path(f'clip.{suffix}')), strict=True)
    assert [frame.mean() for frame in frames] == pytest.approx(range(0, 240, 20), abs=5)
    assert times == pytest.approx(np.arange(12) / 25)


def test_a_video_leaves_the_results_of_images_in_the_same_folder_whole():
    write_video('clip.mov', range(2))
    config = Oracle.on('CocoFileDataset').config
    for given in FILE, 'clip.mov':
        cli('predict', config, 'oracle.pth', given, '--out', 'out')
    assert COCO('out/predicted_images.json').loadRes('out/results.json').anns
    number = frame_results('clip')[0]['results'][0]['category_id']
    assert COCO('out/frame_results/clip.json').cats[number]['name'] == 'red'


def test_the_results_of_another_run_are_inputs_only_if_they_are_named():
    def predicted(given, out):
        cli('predict', config, 'oracle.pth', given, '--out', out)
        return len(COCO(f'{out}/predicted_images.json').imgs)

    config = Oracle.on('MaskFolderDataset').config
    Path('photos').mkdir()
    Image.open(FILE).save('photos/a.png')
    assert predicted('photos', 'photos/first') == predicted('photos', 'photos/second') == 1
    assert predicted('photos/first/overlays', 'third') == 1


def test_a_percentage_is_not_taken_for_a_score(capsys):
    with pytest.raises(SystemExit):
        cli('predict', 'model.pth', 'a.png', '--out', 'out', '--min-score', 50)
    assert "'50' is not a score from 0 to 1" in capsys.readouterr().err


def test_a_phones_video_is_turned_as_a_player_turns_it():
    write_video('a.mov', range(2))
    data = bytearray(Path('a.mov').read_bytes())
    quarter_turn = 0, 2**16, 0, -(2**16), 0, 0, 0, 0, 2**30
    struct.pack_into('>9i', data, data.index(b'tkhd') + 44, *quarter_turn)  # the track's matrix
    Path('clips').mkdir()
    Path('clips/a.mov').write_bytes(data)
    cli('predict', Oracle.on('MaskFolderDataset').config, 'oracle.pth', 'clips', '--out', 'out')
    for line, (_, shown) in zip(frame_results('a'), played('clips/a.mov'), strict=True):
        mask = np.array(Image.open(Path('out', line['mask'])))
        assert mask.shape == (403, 301) and np.array_equal(mask, shown[..., 2] > 127)
    assert played('out/overlays/a.mp4')[1][1].shape == (404, 302, 3)


def test_broken_videos_are_reported_and_their_good_frames_kept(capsys):
    for name in 'short.mov', 'cut.mkv':
        write_video(name, range(40), shape=(48, 96), rate=5)
        Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size * 2 // 3])
    Path('junk.mp4').write_bytes(b'junk' * 99)
    Path('empty.avi').touch()
    config, names = (
        Oracle.on('ClassFolderDataset').config,
        ['short.mov', 'cut.mkv', 'junk.mp4', 'empty.avi'],
    )
    assert '4 of 4' in cli_error('predict', config, 'oracle.pth', *names, '--out', 'out')
    said = capsys.readouterr().err
    assert all(str(Path(name).absolute()) in said for name in names)
    for name in 'short', 'cut':
        assert 5 < len(frame_results(name)) == len(played(f'out/overlays/{name}.mp4')) < 40
        assert frame_results(name)[0]['results'][0]['top'][0]['class'] == NAMES[0]
