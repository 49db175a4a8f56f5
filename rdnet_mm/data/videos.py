"""Read a video's frames as a player shows them, and write frames as a video that players open."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from rdnet_mm.errors import UserError

VIDEO_SUFFIXES = (
    *('.mp4', '.m4v', '.mov', '.3gp', '.mkv', '.webm', '.avi', '.wmv', '.asf', '.flv', '.ogv'),
    *('.mpg', '.mpeg', '.ts', '.mts', '.m2ts', '.mxf', '.h264', '.h265', '.hevc'),
)
#: MPEG's clock, in which every usual frame rate has a whole number of ticks, or nearly.
_TICK = Fraction(1, 90_000)
#: These store only the times of decoding. The times that FFmpeg guesses for B-frames are shuffled.
_WITHOUT_DISPLAY_TIMES = 'avi', 'asf'
_BT601, _LIMITED_RANGE = 6, 1


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def pyav() -> Any:
    try:
        import av
    except ImportError as error:
        raise UserError("Videos need PyAV. Run `pip install 'rdnet-mm[video]'`.") from error
    return av


def read_frames(path: Path) -> Iterator[tuple[float, np.ndarray]]:
    """Each frame's time in seconds since the first, and its upright (H, W, 3) RGB pixels."""
    with _video_stream(path) as stream:
        container, rate, stretch = stream.container, _rate(stream), stream.sample_aspect_ratio or 1
        first, time, end = None, Fraction(0), 0.0
        for packet in container.demux():
            if packet.pts is not None:
                end = max(end, (packet.pts + (packet.duration or 0)) * packet.time_base)
            for frame in packet.decode() if packet.stream.index == stream.index else ():
                tick = frame.dts if container.format.name in _WITHOUT_DISPLAY_TIMES else frame.pts
                time = time + 1 / rate if tick is None else tick * stream.time_base
                first = time if first is None else first
                size = {'width': round(frame.width * stretch), 'height': frame.height}
                pixels = np.rot90(
                    frame.to_ndarray(format='rgb24', **size), round(frame.rotation / 90)
                )
                yield float(time - first), np.ascontiguousarray(pixels)
        if first is None:
            raise UserError(f'Cannot read {path}: it has no frames.')
        # FFmpeg takes the end of a file that was cut short for the end of the video.
        if end and end + 0.5 + 1 / rate < (length := (container.duration or 0) / 1e6):
            raise UserError(f'{path} is cut short: it ends at {float(end):.1f} of {length:.1f} s.')


@contextmanager
def _video_stream(path: Path) -> Iterator[Any]:
    av = pyav()
    try:
        # The whitelist keeps a playlist with a video's suffix from fetching anything.
        with path.open('rb') as file, av.open(file, options={'protocol_whitelist': ''}) as video:
            if not video.streams.video:
                raise UserError(f'Cannot read {path}: it holds no video.')
            yield video.streams.best('video')
    except (av.FFmpegError, OSError) as error:
        reason = f'it is damaged, or is not a video ({error.strerror})'
        raise UserError(f'Cannot read {path}: {reason}.') from error


def _rate(stream: Any) -> Fraction:
    return stream.guessed_rate or stream.average_rate or Fraction(25)


@contextmanager
def video_writer(path: Path, like: Path) -> Iterator[Callable[[float, np.ndarray], None]]:
    """A function that adds (time, RGB pixels) to an H.264 file with the frame rate of `like`."""
    av, last = pyav(), -1
    with _video_stream(like) as source:
        rate = _rate(source)
    with ExitStack() as stack:
        video = stack.enter_context(av.open(stack.enter_context(path.open('wb')), 'w', 'mp4'))
        stream = video.add_stream('h264', rate, {'crf': '20', 'preset': 'veryfast'})
        codec = stream.codec_context
        codec.pix_fmt, codec.time_base = 'yuv420p', _TICK
        codec.colorspace, codec.color_range = _BT601, _LIMITED_RANGE  # as PyAV converts RGB
        stack.callback(lambda: video.mux(stream.encode(None)))  # after Ctrl-C the file plays too

        def write(time: float, pixels: np.ndarray) -> None:
            nonlocal last
            # Players need 4:2:0 colour, which needs even sides.
            pixels = np.pad(
                pixels, [(0, len(pixels) % 2), (0, pixels.shape[1] % 2), (0, 0)], 'edge'
            )
            if last < 0:
                codec.height, codec.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(pixels, 'rgb24')
            frame.pts = last = max(round(time / _TICK), last + 1)
            frame.time_base = _TICK
            video.mux(stream.encode(frame))

        yield write
