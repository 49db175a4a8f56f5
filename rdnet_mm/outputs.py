"""The rule for everything that a command writes.

A command never replaces one of its inputs. It may replace a result that the same command left and
that nobody has edited. Anything else needs `--overwrite`. Nor does it put images where a data set
would find them and take them for data. The check comes before the work.

A hidden file beside each output lists the checksums of the results. Lines are only ever appended
to it, so several ranks can share it and a killed process cannot corrupt it. A file that it does not
list, for whatever reason, is treated as the user's.
"""

import hashlib
import json
import os
from argparse import ArgumentParser
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from rdnet_mm.errors import UserError

RECORD = '.rdnet-mm-results'


def add_overwrite_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        '--overwrite',
        action='store_true',
        help='replace files that this command did not write, or that were edited; never an input',
    )


class Outputs:
    """What a command is about to write. Raises a `UserError` if the rule forbids any of it.

    Do the work inside `with Outputs(...)`. Leaving the block records the files that were written,
    after an error or Ctrl-C too. With several ranks, construct it on each before the first barrier,
    so that all raise the same error, and leave the block after their last barrier.

    Args:
        command: The command's name.
        files: Files that it writes.
        folders: Folders in which it may write any file.
        inputs: Files that it reads, and folders of them. They are looked at only if an output
            exists, and those that do not exist are ignored.
        searched: Folders in which a data set takes every image for data or labels.
        overwrite: Whether `--overwrite` was given.
    """

    def __init__(
        self,
        command: str,
        *,
        files: Iterable[str | Path] = (),
        folders: Iterable[str | Path] = (),
        inputs: Iterable[str | Path] = (),
        searched: Iterable[Path] = (),
        overwrite: bool = False,
    ) -> None:
        self.command = command
        single = [_writable(_file_path(file), is_folder=False) for file in files]
        whole = [_writable(Path(folder).resolve(), is_folder=True) for folder in folders]
        self.paths = single + whole
        self._before = {file: _stamp(file) for path in self.paths for file in _files_at(path)}
        results: dict[Path, set[str]] = {}
        for path in self.paths:
            results |= earlier_results(command, path)
        if self._before:
            self._refuse_inputs(inputs, results)
        _refuse_searched([file for file in single if file.suffix == '.png'] + whole, searched)
        if not overwrite:
            self._refuse_others(results)

    def __enter__(self) -> 'Outputs':
        return self

    def __exit__(self, *_: object) -> None:
        for path in self.paths:
            written = [file for file in _files_at(path) if _stamp(file) != self._before.get(file)]
            _record(self.command, path.parent, ((file, checksum(file)) for file in written))

    def _refuse_inputs(self, inputs: Iterable[str | Path], results: Collection[Path]) -> None:
        existing = {_identity(file): file for file in self._before if file.exists()}
        # A folder may hold a million images, so only those that could be an output get a `stat`.
        names = {file.resolve().name for file in existing.values()}
        hard_links = any(file.stat().st_nlink > 1 for file in existing.values())
        for given in dict.fromkeys(Path(path).expanduser().resolve() for path in inputs):
            # Results may be kept in a place of their own somewhere below a folder of data.
            below = [path for path in self.paths if given in path.parents]
            suspects = (
                Path(entry)
                for entry in walk(given)
                if hard_links or entry.is_symlink() or entry.name in names
            )
            for read in suspects if given.is_dir() else [given]:
                if read in results and any(map(read.is_relative_to, below)):
                    continue
                if read.exists() and (file := existing.get(_identity(read))):
                    alias = '' if file == read else f', as {read}'
                    raise UserError(
                        f'{file} is an input of this command{alias}. An input is never replaced, '
                        'even with --overwrite. Write the results somewhere else.'
                    )

    def _refuse_others(self, results: dict[Path, set[str]]) -> None:
        for file in self._before:
            if file not in results or file.is_symlink():
                reason = f'there is no record that `{self.command}` wrote it'
            elif checksum(file) not in results[file]:
                reason = f'it has been edited since `{self.command}` wrote it'
            else:
                continue
            raise UserError(
                f'{file} already exists, and {reason}. '
                'Write the results somewhere else, or pass --overwrite to replace it.'
            )


def _refuse_searched(images: Collection[Path], searched: Iterable[Path]) -> None:
    """A predicted mask in such a folder would be scored against, or trained on, as the truth."""
    for folder in searched:
        for path in images:
            if path.is_relative_to(folder.resolve()):
                raise UserError(
                    f'{path} is inside {folder}, where the data set looks for its images, so the '
                    'results would be read as data or labels. Write them outside that folder.'
                )


def earlier_results(command: str, path: Path) -> dict[Path, set[str]]:
    """The files that `command` has written at or below a resolved `path`, with their checksums."""
    results: dict[Path, set[str]] = {}
    record = path.parent / RECORD
    for line in record.read_bytes().splitlines() if record.is_file() else ():
        with suppress(ValueError):  # a line is incomplete if its process was killed
            author, name, digest = json.loads(line)
            if author == command and name.partition('/')[0] == path.name:
                results.setdefault(path.parent / name, set()).add(digest)
    return results


def write_result(command: str, path: Path, write: Callable[[Path], object]) -> None:
    """Write a file atomically. It is recorded first, so a killed run can still replace it later."""
    path = _file_path(path)

    def write_and_record(partial: Path) -> None:
        write(partial)
        _record(command, path.parent, [(path, checksum(partial))])

    write_whole(path, write_and_record)


def write_whole(path: Path, write: Callable[[Path], object], advice: str = '') -> None:
    """Write atomically: `write` fills a temporary file, which is synced and renamed to `path`.

    Args:
        advice: What to do if the write fails, for the error's message.
    """
    partial = path.with_name(f'.{path.name}.partial')
    try:
        write(partial)
        _sync(partial, os.O_RDWR)
        partial.replace(path)
        if os.name == 'posix':
            _sync(path.parent, os.O_RDONLY)
    except OSError as error:
        message = f'Could not save {path}: {error.strerror or error}. {advice}'
        raise UserError(message.rstrip()) from error
    finally:
        partial.unlink(missing_ok=True)


def checksum(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open('rb') as stream:
        while chunk := stream.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _record(command: str, folder: Path, checksums: Iterable[tuple[Path, str]]) -> None:
    with suppress(OSError):  # the results are fine, but replacing them will need --overwrite
        lines = [
            '\n' + json.dumps([command, file.relative_to(folder).as_posix(), digest])
            for file, digest in checksums
        ]
        if lines:
            with (folder / RECORD).open('ab') as record:
                record.write(''.join(lines).encode())


def _file_path(file: str | Path) -> Path:
    """An absolute path with no link in it, unless the file itself is one."""
    return Path(file).parent.resolve() / Path(file).name


def _writable(path: Path, is_folder: bool) -> Path:
    if path.exists() and path.is_dir() != is_folder:
        found, wanted = ('file', 'folder') if is_folder else ('folder', 'file')
        raise UserError(f'{path} is a {found}, where a {wanted} is to be written.')
    start = path if is_folder else path.parent
    folder = next(folder for folder in (start, *start.parents) if folder.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f'Cannot write {path}: {folder} is not a folder that you can write in.')
    return path


def _files_at(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted(Path(entry) for entry in walk(path) if entry.name != RECORD)
    return [path] if os.path.lexists(path) else []


def walk(root: Path, skipped: tuple[str, ...] = ()) -> Iterator[os.DirEntry[str]]:
    """The files below `root`, leaving out the files and folders that start with one of `skipped`.

    Links are followed, and each folder is visited once: under its own name if that is below
    `root`, and otherwise under its first link. A link to a folder above it is a loop, and is not
    followed. Links to files are all kept, since caches store equal files as links to one blob.
    """
    pending = deque([root] if root.is_dir() else [])
    seen = set(map(_identity, root.resolve().parents)) if pending else set()
    while pending:
        folder = pending.pop()
        if (identity := _identity(folder)) in seen:
            continue
        seen.add(identity)
        with suppress(PermissionError):  # such as lost+found
            for entry in sorted(os.scandir(folder), key=attrgetter('name')):
                if entry.name.startswith(skipped):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    pending.append(Path(entry))
                elif not (entry.is_symlink() and _leads_to_folder(entry)):
                    yield entry
                elif Path(entry).resolve() not in folder.resolve().parents:
                    pending.appendleft(Path(entry))


def _leads_to_folder(link: os.DirEntry[str]) -> bool:
    try:
        return link.is_dir()
    except OSError:  # a link to itself, or into a folder that we may not read
        return False


def _identity(path: Path) -> tuple[int, int]:
    """A value that is equal for all paths to one file, including symbolic and hard links."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _stamp(file: Path) -> tuple[int, ...]:
    """A value that changes when the file is written."""
    status = file.lstat()
    return status.st_ino, status.st_size, status.st_mtime_ns
