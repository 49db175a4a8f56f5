"""The side that each image was drawn for, as a string that a config can hold.

It reads `SEED:SLOTS:DATA`. An image's path hashes to one of SLOTS numbers. DATA holds the gaps
between the numbers that are taken, each with its side, and takes about 3.5 characters an image.
"""

import base64
import hashlib
import zlib
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from rdnet_mm.data.files import text_key
from rdnet_mm.errors import UserError

#: One in this many new images is taken for a recorded one, and gets its side.
_SLOTS_PER_IMAGE = 2**16


class Side(IntEnum):
    TRAIN = 0
    VAL = 1
    NEITHER = 2


def write_record(images: Sequence[str], sides: Sequence[Side], seed: int) -> str:
    # Two spellings of one accent are two files on Linux, but have one digest.
    by_digest = dict(zip(map(_digest, images), sides, strict=True))
    digests, values = (np.fromiter(column, np.int64) for column in (by_digest, by_digest.values()))
    slots = _SLOTS_PER_IMAGE * len(digests)
    while True:
        order = np.argsort(digests % slots, kind='stable')
        gaps, ordered = np.diff(digests[order] % slots, prepend=0), values[order]
        if not np.diff(ordered)[gaps[1:] == 0].any():  # no slot holds images of two sides
            break
        slots += slots // 8
    codes = gaps * len(Side) + ordered
    # The high bytes are mostly zero, and compress well when they lie together.
    planes = codes.astype('<u4').view(np.uint8).reshape(-1, 4).T.tobytes()
    return f'{seed}:{slots}:{base64.b64encode(zlib.compress(planes)).decode()}'


def read_record(record: str, images: Sequence[str], seed: int) -> dict[int, Side]:
    """By index, the sides of those `images` that are recorded. Another seed starts afresh."""
    try:
        written_seed, written_slots, data = record.split(':')
        planes = np.frombuffer(zlib.decompress(base64.b64decode(data)), np.uint8).reshape(4, -1)
        slots = int(written_slots)
    except (ValueError, zlib.error) as error:
        raise UserError(
            f"The config's record of its split, `drawn='{record[:20]}…'`, is damaged. Restore it, "
            "or set `drawn=''` to draw the split again."
        ) from error
    if written_seed != str(seed):
        return {}
    gaps, sides = np.divmod(planes.T.copy().view('<u4').ravel().astype(np.int64), len(Side))
    by_slot = dict(zip(gaps.cumsum().tolist(), np.array(list(Side), object)[sides], strict=True))
    found = (by_slot.get(_digest(image) % slots) for image in images)
    return {i: side for i, side in enumerate(found) if side is not None}


def _digest(image: str) -> int:
    return int.from_bytes(hashlib.sha256(text_key(image).encode()).digest()[:7], 'big')
