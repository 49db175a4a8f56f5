"""mmengine cannot parse a config that starts with a byte order mark, as Windows editors write."""

from pathlib import Path
from typing import IO, Any

from mmengine.config import config


def patch() -> None:
    # That module calls `open` in a dozen places, so shadow the builtin there.
    config.open = _open


def _open(file: str, mode: str = 'r', encoding: str | None = None) -> IO[Any]:
    reads_utf8 = (mode, encoding) == ('r', 'utf-8')
    return Path(file).open(mode, encoding='utf-8-sig' if reads_utf8 else encoding)
