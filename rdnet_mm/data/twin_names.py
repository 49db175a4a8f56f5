"""Tell from their paths which images are copies, augmentations or tiles of one picture.

A name alone rarely settles it: `cat (2)` is a copy of `cat`, or the second of 500 cats. So each
rule proposes a source for a name, and then looks at all the names with that source.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from math import gcd
from typing import NamedTuple

from rdnet_mm.data.files import text_key

_SUFFIX = 'jpe?g|png|bmp|tiff?|webp|gif|jfif'
#: Words that say "made from another image" wherever they stand.
_DERIVED = (
    r'aug(?:ment(?:ed|ations?)?)?|(?:[hv]|horizontal|vertical)?[_-]?flip(?:ped)?(?:lr|ud|tb|[hvxy])?|'
    r'rot(?:ated?|ation)?|mirror(?:ed)?|copy|kopie|copie|copia|cópia|копия|副本|コピー'
)
#: Words that may also name what a picture shows.
_EFFECT = (
    r'blur(?:red)?|nois[ey]|bright(?:ness|er)?|dark(?:er)?|contrast|gamma|sharp(?:en(?:ed)?)?|hsv|'
    r'gr[ae]y(?:scale)?|jitter|crop(?:ped)?|zoom(?:ed)?|shear(?:ed)?|shift(?:ed)?|scaled?|resized?|'
    r'elastic|transposed?|translated?|edited|orig(?:inal)?|horizontal|vertical|(?:new)?\d+deg'
)
_MARK = rf'(?:{_DERIVED}|{_EFFECT})(?:[ _-]{{0,2}}\d+(?:\.\d+)?(?:deg)?| ?\(\d+\)|_[hv]|_lr|_ud)?'
_EXPORTED = re.compile(
    rf'(.+?)(?:[_.](?:{_SUFFIX}))*\.rf\.[0-9a-z]{{6,}}|'  # Roboflow
    rf'.+?_original_(.+)\.(?:{_SUFFIX})_[0-9a-f-]{{36}}'  # Augmentor
)
_ANY_WORD, _DERIVED_WORD = re.compile(f'{_DERIVED}|{_EFFECT}'), re.compile(_DERIVED)
_MARK_AFTER = re.compile(rf'(?:\.(?:{_SUFFIX}))?(?:[ _.(-]+|(?<=\d)(?=\D)|(?<=deg)){_MARK}\)?$')
_MARK_BEFORE = re.compile(rf'(?:copy (?:\(\d+\) )?of |{_MARK}[ _-])(?=.)')
_COUNTER = re.compile(r'(?<=[^ ])( ?\()\d\d?\)$|(?<=\d)[_-]\d\d?$')
_DERIVED_FOLDER = re.compile(rf'(?:^|[ _-]+)(?:{_DERIVED})(?:[_-]?\d{{1,3}}| \(\d+\))?(?:$|[ _-]+)')
_PLAIN_FOLDER = re.compile(r'(?:jpeg)?images?|imgs?|orig(?:inals?)?|raw|output|tiles|patches|')

_POSITION = re.compile(
    r'(?<![a-z])(?:[xy][=_-]?\d+[ ,_-]*[xy][=_-]?\d+|r(?:ow)?[_-]?\d+[_-]?c(?:ol)?[_-]?\d+|'
    r'c(?:ol)?[_-]?\d+[_-]?r(?:ow)?[_-]?\d+)(?![^\W_wz])|__[\d.]+__\d+___\d+$'  # the last is DOTA's
)
_TILE_NUMBER = re.compile(
    r'(?:(?<![a-z])(?:tile|patch|chip)|(?<=\d[_-])crop)[ _-]?\d+(?:[_-]\d+)*$'
)
_OFFSETS = [
    re.compile(rf'(?:(.*?)[_-]+)??(\d{{1,6}})[_-](\d{{1,6}}){size}')
    for size in (r'[_-](?:0|\d{2,6})[_-]\d{2,6}', '')
]
_SLIDE_FOLDER = re.compile(
    r'(?:.*/)?(?:(?:slide|wsi)[ _-]?\d[^/]*|[^/]*\d[ _-](?:tiles|patches)|'
    r'(?:tiles|patches)/[^/]*\d[^/]*)'
)
_DIGIT = re.compile(r'\d')
#: The most files that are taken to be made from one name, if that has no number (`cat`) and if it
#: has one (`IMG_12`). More are a series of different pictures.
_MOST_COPIES, _MOST_AUGMENTATIONS = (5, 20), (12, 64)


class Source(NamedTuple):
    """The picture that a file was made from, which need not be there itself."""

    folder: str
    stem: str


def copy_sources(paths: Sequence[str]) -> list[Source]:
    """For each of `paths`, the image that it is a copy or an augmentation of, or else itself."""
    names, derived = [], []
    for path in paths:
        folder, _, name = text_key(path).lower().rpartition('/')
        names.append(Source(_plain(folder), _unexported(name.rpartition('.')[0] or name)))
        derived.append(_is_derived(folder))
    sources = _without_counters(_without_marks(_without_counters(names)))

    # `aug/1_flip` belongs to `day1/1`, if no other folder has a `1`.
    if any(derived):
        originals = defaultdict(set)
        for source, is_derived in zip(sources, derived, strict=True):
            if not is_derived:
                originals[source.stem].add(source)
        for i, source in enumerate(sources):
            if derived[i] and len(originals[source.stem]) == 1:
                [sources[i]] = originals[source.stem]
    return sources


def tile_sources(
    paths: Sequence[str], sources: Sequence[Source], classes: Collection[str] = ()
) -> dict[int, Source]:
    """By index into `paths`, the scene that an image was cut from, or that it is.

    Args:
        sources: The result of `copy_sources`.
        classes: Names that do not tell scenes apart, since one scene's tiles may be of any class.
    """
    neutral = {text_key(name).lower() for name in classes}
    scenes: dict[int, Source] = {}
    for i, scene, placed in _tiles(paths, sources):
        folder = '/'.join(part for part in sources[i].folder.split('/') if part not in neutral)
        scene = scene.strip(' _-.,([')
        if scene not in neutral and not _PLAIN_FOLDER.fullmatch(scene):
            scenes[i] = Source(folder, scene)
        elif folder or placed:  # `tile_3` alone says nothing of where it came from
            above, _, name = folder.rpartition('/')
            scenes[i] = Source(above, name) if _DIGIT.search(name) else Source(folder, '')

    # A scene's tiles may be sorted into several folders. But if two folders have a tile of one
    # name, then each has a scene of its own.
    homes: dict[tuple[str, str], str] = {}
    reused = {''}
    for i, (folder, stem) in scenes.items():
        if homes.setdefault((stem, sources[i].stem), folder) != folder:
            reused.add(stem)
    scenes = {i: s if s.stem in reused else Source('', s.stem) for i, s in scenes.items()}
    known = {scene.stem for scene in scenes.values() if scene.stem not in reused}
    whole = defaultdict(set)
    for source in sources:
        if source.stem in known:
            whole[source.stem].add(source)
    uncut = {
        i: Source('', s.stem) for i, s in enumerate(sources) if len(whole.get(s.stem, ())) == 1
    }
    return uncut | scenes


@lru_cache(maxsize=2**12)
def _plain(folder: str) -> str:
    """`folder` without the parts that tell an original from its copy: `aug/cat` is `images/cat`."""
    parts = (_DERIVED_FOLDER.sub('', part) for part in folder.split('/'))
    return '/'.join(part for part in parts if not _PLAIN_FOLDER.fullmatch(part))


@lru_cache(maxsize=2**12)
def _is_derived(folder: str) -> bool:
    return any(map(_DERIVED_FOLDER.search, folder.split('/')))


def _has_number(name: Source) -> bool:
    return bool(_DIGIT.search(name.stem))


def _unexported(stem: str) -> str:
    while ('.rf.' in stem or '_original_' in stem) and (match := _EXPORTED.fullmatch(stem)):
        stem = match[1] or match[2]
    return stem


def _without_marks(names: list[Source]) -> list[Source]:
    """Drop `_flip` and `- Copy`, except where they name a series such as `leaf_blur_001`."""
    present = set(names)
    bases = {name: _unmarked(name, present) for name in present if _ANY_WORD.search(name.stem)}
    sizes = Counter(bases.values())

    def is_believed(name: Source, base: Source) -> bool:
        marks = name.stem.replace(base.stem, '', 1)
        if base in present or not _DIGIT.search(marks):
            return True
        is_likely = _has_number(base) or bool(_DERIVED_WORD.search(marks))
        return is_likely and sizes[base] <= _MOST_AUGMENTATIONS[_has_number(base)]

    believed = {name: base for name, base in bases.items() if is_believed(name, base)}
    return [believed.get(name, name) for name in names] if believed else names


def _unmarked(name: Source, present: Collection[Source]) -> Source:
    stem = name.stem
    while (match := _MARK_AFTER.search(stem)) and match.start():
        stem = stem[: match.start()]
    while match := _MARK_BEFORE.match(stem):
        rest = stem[match.end() :]
        # In `aug_0_1234` and `noise_12`, what follows the word is only a number.
        if Source(name.folder, rest) not in present and not any(map(str.isalpha, rest)):
            break
        stem = rest
    return Source(name.folder, stem)


def _without_counters(names: list[Source]) -> list[Source]:
    """Drop the `(1)` or `_1` that a browser or a file manager adds to a name that is taken."""
    present, copies = set(names), defaultdict(list)
    for name in present:
        if match := _COUNTER.search(name.stem, len(name.stem) - len(' (99)')):
            base = Source(name.folder, name.stem[: match.start()])
            if base in present or (match[1] and _has_number(base)):
                copies[base].append(name)
    few = {
        name: base
        for base, own in copies.items()
        if len(own) <= _MOST_COPIES[_has_number(base) and base in present]
        for name in own
    }
    return [few.get(name, name) for name in names] if few else names


def _tiles(paths: Sequence[str], sources: Sequence[Source]) -> Iterator[tuple[int, str, bool]]:
    """Each tile's index, the name before its position or number, and whether it has a position."""
    rest = {}
    for i, (_, stem) in enumerate(sources):
        if match := _POSITION.search(stem):
            yield i, re.sub(r'(tile|patch|chip)?[ _-]*$', '', stem[: match.start()]), True
        elif match := _TILE_NUMBER.search(stem):
            yield i, stem[: match.start()], False
        elif _is_slide(paths[i].rpartition('/')[0]):
            yield i, '', False
        elif '_' in stem or '-' in stem:
            rest[i] = stem
    for pattern in _OFFSETS:
        grids: dict[Source, dict[int, tuple[int, int]]] = defaultdict(dict)
        for i, stem in rest.items():
            if match := pattern.fullmatch(stem):
                grids[Source(sources[i].folder, match[1] or '')][i] = int(match[2]), int(match[3])
        # Rows and columns look like any two counters, unless several scenes have a full grid.
        full = {scene for scene, grid in grids.items() if _is_full({*grid.values()})}
        neighbours = Counter(map(_place, full))
        for scene, grid in grids.items():
            is_numbered = _DIGIT.search(scene.stem or scene.folder)
            is_grid = scene in full and neighbours[_place(scene)] >= (2 if is_numbered else 3)
            if is_grid or _are_offsets({*grid.values()}):
                for i in grid:
                    del rest[i]
                    yield i, scene.stem, True


@lru_cache(maxsize=2**12)
def _is_slide(folder: str) -> bool:
    return bool(_SLIDE_FOLDER.fullmatch(folder.lower()))


def _place(scene: Source) -> str:
    """The folder that a scene is in. Tiles with no name of their own may have a folder's."""
    above, _, name = scene.folder.rpartition('/')
    return above if not scene.stem and _DIGIT.search(name) else scene.folder


def _is_full(cells: Collection[tuple[int, int]]) -> bool:
    """Whether `cells` nearly fill a grid that counts from 0 or 1 and is shaped like a picture."""
    axes = list(zip(*cells, strict=True))
    short, long = sorted(max(axis) - min(axis) + 1 for axis in axes)
    is_grid = max(map(min, axes)) <= 1 < short and long <= 3 * short
    return is_grid and len(cells) > 0.75 * short * long


def _are_offsets(corners: Collection[tuple[int, int]]) -> bool:
    """Whether `corners` are multiples of a stride in pixels, apart from a last row and column."""
    if all(min(axis) == 1 for axis in zip(*corners, strict=True)):  # as MATLAB counts
        corners = [(x - 1, y - 1) for x, y in corners]
    axes = [sorted(set(axis) - {0}) for axis in zip(*corners, strict=True)]
    values = [value for axis in axes for value in axis]
    if len(corners) < 2 or min(values) < 8:
        return False
    if not all(16 <= gcd(*axis[:-1]) <= 8192 for axis in axes if len(axis) > 1):
        return False
    if gcd(*values) % 16 == 0:
        return True
    # Other strides must not pass for minutes, for every hundredth frame or for times of day.
    if max(values) < 60 or (not all(axes) and len(values) > 4):
        return False
    return any(0 in corner for corner in corners) or (min(map(len, axes)) > 1 and len(values) > 5)
