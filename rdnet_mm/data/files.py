"""List a user's files, and read the lists of names that they wrote."""

import os
import posixpath
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from rdnet_mm.errors import UserError
from rdnet_mm.outputs import walk

#: The images that the first release listed. The splits of its configs are drawn from these alone.
FIRST_SUFFIXES = ('.jpg', '.jpeg', '.png', '.bmp', '.tif', '.tiff', '.webp', '.ppm', '.pgm')
IMAGE_SUFFIXES = (
    *FIRST_SUFFIXES,
    *('.jfif', '.jpe', '.jif', '.mpo', '.gif', '.avif', '.jp2', '.j2k', '.jpf', '.jpx'),
    *('.pbm', '.pnm', '.tga', '.pcx', '.dib', '.btf'),
)
#: As `suffixes`, asks for every file.
ANY_SUFFIX = ('',)
_UNREADABLE = {
    'HEIC': ('.heic', '.heif'),
    'JPEG XL': ('.jxl',),
    'DICOM': ('.dcm', '.dicom'),
    'NIfTI': ('.nii', '.nii.gz'),
    'NRRD or MetaImage': ('.nrrd', '.mha', '.mhd'),
    'camera RAW': ('.raw', '.dng', '.cr2', '.cr3', '.nef', '.arw', '.orf', '.raf', '.rw2'),
    'NumPy': ('.npy', '.npz'),
    'whole-slide': ('.svs', '.ndpi', '.mrxs', '.scn'),
    "microscope makers'": ('.czi', '.nd2', '.lif', '.lsm', '.oib'),
    'high dynamic range': ('.exr', '.hdr'),
    'FITS': ('.fits',),
    'Photoshop': ('.psd',),
    'SVG': ('.svg',),
}
UNREADABLE_SUFFIXES = tuple(suffix for kind in _UNREADABLE.values() for suffix in kind)


class LeftOut(NamedTuple):
    """A file or an object that is not used.

    `reason` is the same for all of a kind, so that they can be counted: 'its box has no area'.
    """

    #: 'file' or 'object'.
    unit: str
    name: str
    reason: str


def leave_out(files: Iterable[str], reason: str) -> list[LeftOut]:
    return [LeftOut('file', file, reason) for file in files]


def list_files(root: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[str]:
    """Sorted paths under `root`, relative to it, skipping hidden files and `__MACOSX`."""
    root = root.absolute()
    start = len(str(root).rstrip(os.sep)) + 1
    paths = (entry.path[start:].replace(os.sep, '/') for entry in walk(root, ('.', '__MACOSX')))
    return sorted(with_suffix(paths, suffixes), key=text_key)


def with_suffix(files: Iterable[str], suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[str]:
    return [file for file in files if file.lower().endswith(suffixes)]


def called(files: Iterable[str], *names: str) -> list[str]:
    """Those of `files` that have one of these lower-case names, in any case and any folder."""
    return [file for file in with_suffix(files, names) if base_name(file).lower() in names]


def wrapper_of(files: Sequence[str]) -> str:
    """The folder that holds all of `files`, as unzipping leaves one: `data/`, or '' for none."""
    shared = posixpath.commonpath({*map(folder_of, files)} or {''})
    return shared and f'{shared}/'


def unreadable_images(files: Iterable[str]) -> list[LeftOut]:
    """Those of `files` that are images in a format which we cannot decode."""
    return [
        LeftOut('file', file, f'{kind} files are not read; convert them to PNG or TIFF')
        for file in with_suffix(files, UNREADABLE_SUFFIXES)
        for kind, suffixes in _UNREADABLE.items()
        if file.lower().endswith(suffixes)
    ]


def read_text(file: Path) -> str:
    try:
        return file.read_text('utf-8-sig')
    except UnicodeDecodeError as error:
        raise not_utf8(file) from error
    except OSError as error:
        raise UserError(f'Cannot read {file}: {error.strerror}.') from error


def not_utf8(file: Path) -> UserError:
    return UserError(f'{file} is not UTF-8. Save it in that encoding.')


def read_lines(file: Path) -> list[str]:
    """The non-blank lines of a user's text file, stripped."""
    return list(filter(None, map(str.strip, read_text(file).splitlines())))


def read_head(file: Path, size: int = 2**16) -> bytes:
    """The start of a text file, to recognise its format by. A broken link counts as empty."""
    try:
        with file.open('rb') as stream:
            return stream.read(size).replace(b'\0', b'')  # so that UTF-16 is recognised too
    except OSError:
        return b''


def folder_of(path: str) -> str:
    return path.rpartition('/')[0]


def stem_of(path: str) -> str:
    """The name by which an image and its label pair up: in lower case, and without its suffix."""
    return base_name(path).rpartition('.')[0].lower()


def base_name(path: str) -> str:
    """The `text_key` of the last part of a path that is written with forward slashes."""
    return text_key(path.rpartition('/')[2])


def text_key(name: str) -> str:
    """Normalise a name for comparison. macOS stores 'é' as two characters, and others as one."""
    return name if name.isascii() else unicodedata.normalize('NFC', printable(name))


def printable(text: str) -> str:
    r"""`text` with the bytes of a file name that are not UTF-8 written out, as in `caf\xe9.png`."""
    return text.encode(errors='surrogateescape').decode(errors='backslashreplace')
