"""Lock a work folder, and list and order the checkpoints in it."""

import errno
import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from logging import Logger
from pathlib import Path
from typing import Any

from rdnet_mm.errors import UserError
from rdnet_mm.weights.files import read_meta

INTERIM = 'interim_{}.pth'


@contextmanager
def exclusive(folder: Path, logger: Logger) -> Iterator[None]:
    """Lock `folder` against other runs. The lock ends with this process, even if it is killed."""
    if os.name != 'posix':
        yield
        return
    import fcntl

    with (folder / '.lock').open('a+') as file:
        try:
            # Unlike `flock`, this is not inherited by data workers, which can outlive a kill.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                file.seek(0)
                raise UserError(
                    f'{folder} is in use by a live run ({file.read()}). Pass another `--work-dir`.'
                ) from error
            logger.warning(f'{folder} cannot be locked ({error}), so keep other runs out of it.')
        file.truncate(0)
        file.write(f'process {os.getpid()} on {socket.gethostname()}')
        file.flush()
        yield


def checkpoints_in(folder: Path, template: str = INTERIM, best: bool = False) -> list[Path]:
    """The checkpoints that a run has saved in `folder`, newest first, and with `best` those too."""
    names = INTERIM, 'iter_{}.pth', 'epoch_{}.pth', template
    either = '|'.join(re.sub(r'\\\{.*?\\\}', r'\\d+', re.escape(name)) for name in names)
    prefix = '(?:best_.*_)?' if best else ''
    pattern = re.compile(f'{prefix}(?:{either})')
    found = [path for path in folder.glob('*') if pattern.fullmatch(path.name)]
    return sorted(found, key=progress, reverse=True)


def progress(path: Path) -> tuple[float, int, int]:
    """The `position` of a checkpoint, read from the file, since names mix epochs and steps.

    An unreadable one counts as the newest, so that a resume tries it first and reports it.
    """
    try:
        return position(read_meta(path))
    except (UserError, KeyError):
        return float('inf'), 0, 0


def position(meta: Mapping[str, Any]) -> tuple[float, int, int]:
    """A key that orders checkpoints: (epochs of data seen, step, finished epochs).

    The step alone would not do: it goes down when a resume raises the total batch.
    """
    length = (meta.get('run') or {}).get('epoch_steps')
    return meta['iter'] / length if length else meta['epoch'], meta['iter'], meta['epoch']


def set_aside(paths: list[Path], folder: Path) -> Path:
    """Move `paths`, oldest first, into a new folder whose name starts as `folder` does."""
    names = (folder.with_name(folder.name + (f'_{i}' if i else '')) for i in count())
    folder = next(name for name in names if not name.exists())
    folder.mkdir()
    for path in reversed(paths):
        path.replace(folder / path.name)
    return folder
