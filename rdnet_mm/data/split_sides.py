"""Put each image on a side of a drawn split, with its twins."""

import hashlib
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from rdnet_mm.data.split_record import Side
from rdnet_mm.data.twins import Twins, groups

VAL_SHARE = 0.2
#: A class's share may be this far off before the draw is corrected. A correction depends on the
#: other images, so the fewer there are, the fewer images move when more data is drawn afresh.
_SLACK = 0.02


def first_sides(
    twins: Twins, images: Sequence[str], classes: Sequence[str], seed: int
) -> dict[int, Side]:
    """Hold out about a fifth of each class."""
    everything, totals = range(len(images)), Counter(classes)
    ranks = [_rank(seed, *family) for family in twins.families]
    scenes = []
    for tiles in twins.tiles:
        if len(tiles) < sum(totals[name] for name in {classes[i] for i in tiles}):
            scenes.append(tiles)
            continue
        # A class that is one scene has to be cut. A strip along its edge touches least of the rest.
        for place, i in enumerate(sorted(tiles, key=lambda i: _numbers(images[i]), reverse=True)):
            ranks[i] = (place + 0.5) / len(tiles)
    equal, blanks = _apart_from_blanks(twins)

    def rank(group: list[int]) -> float:
        return ranks[min(group, key=twins.families.__getitem__) if len(group) > 1 else group[0]]

    # If all the images are twins, some must be parted. The report of overlaps then says so.
    for links in [*equal, *twins.copies, *scenes], [*equal, *twins.copies], []:
        ranked = sorted(groups(everything, links), key=rank)
        if val := _balanced(ranked, bisect_left(ranked, VAL_SHARE, key=rank), classes):
            break
    sides = dict.fromkeys(everything, Side.TRAIN) | dict.fromkeys(val, Side.VAL)
    return sides | _stray_blanks(blanks if links else [], sides, {})


def later_sides(twins: Twins, recorded: Mapping[int, Side], seed: int) -> dict[int, Side]:
    """Find a side for each image that was added since the others were `recorded`."""
    equal, blanks = _apart_from_blanks(twins)
    links = [*equal, *twins.copies, *twins.tiles]
    near: dict[int, set[Side]] = {i: set() for i in range(len(twins.families)) if i not in recorded}
    for members in links:
        taken = {recorded[i] for i in members if i in recorded} - {Side.NEITHER}
        for i in near.keys() & members if taken else ():
            near[i] |= taken

    sides = dict(recorded) | {i: Side.NEITHER for i, taken in near.items() if len(taken) > 1}
    for group in groups((i for i in near if i not in sides), links):
        if taken := set().union(*(near[i] for i in group)):
            sides |= dict.fromkeys(group, taken.pop() if len(taken) == 1 else Side.NEITHER)
            continue
        # Any of these may have come first and had its own side, so none is put on the other one.
        val = {i for i in group if _rank(seed, *twins.families[i]) < VAL_SHARE}
        held = Side.VAL if len(val) == len(group) else Side.NEITHER
        sides |= {i: held if i in val else Side.TRAIN for i in group}
    return sides | _stray_blanks(blanks, sides, recorded)


def _rank(seed: int, folder: str, stem: str) -> float:
    digest = hashlib.sha256(f'{seed}:{folder}/{stem}'.encode()).digest()
    return int.from_bytes(digest[:6], 'big') / 2**48


def _numbers(name: str) -> list[int]:
    return [int(number) for number in re.findall(r'\d+', name.rpartition('/')[2])]


def _apart_from_blanks(twins: Twins) -> tuple[list[list[int]], list[list[int]]]:
    """The sets of equal files, and apart from them those that many tiles share.

    Such tiles are blank margins. As twins they would chain all the scenes into one group.
    """
    tiles = {i for members in twins.tiles for i in members}
    sets: tuple[list[list[int]], list[list[int]]] = [], []
    for members in twins.equal:
        sets[len(tiles.intersection(members)) > 2].append(members)
    return sets


def _stray_blanks(
    blanks: Iterable[list[int]], sides: Mapping[int, Side], recorded: Mapping[int, Side]
) -> dict[int, Side]:
    """Leave out the blank tiles that would be on a second side."""
    strays: dict[int, Side] = {}
    for members in blanks:
        settled = {recorded[i] for i in members if i in recorded} - {Side.NEITHER}
        kept = min(settled or {sides[i] for i in members})  # training, if it has one
        strays |= {i: Side.NEITHER for i in members if sides[i] != kept and i not in recorded}
    return strays


def _balanced(ranked: Sequence[list[int]], drawn: int, classes: Sequence[str]) -> set[int]:
    """The first `drawn` groups, with the least change that gives each class its share."""
    totals = Counter(classes)
    held = set(range(drawn))
    counts = {**dict.fromkeys(totals, 0), **Counter(classes[i] for g in held for i in ranked[g])}

    def error(name: str, count: int) -> float:
        total = totals[name]
        excess = abs(count - round(total * VAL_SHARE)) - int(total * _SLACK)
        return max(excess, 0) / total if count < total else len(totals)

    def counts_after_moving(g: int) -> dict[str, int]:
        after: dict[str, int] = {}
        for name in map(classes.__getitem__, ranked[g]):
            after[name] = after.get(name, counts[name]) + (-1 if g in held else 1)
        return after

    if any(error(name, counts[name]) for name in totals):
        # Groups leave from the end of the drawn ones, and join from the front.
        for g in *reversed(range(drawn)), *range(len(ranked)):
            after = counts_after_moving(g)
            if sum(error(name, n) - error(name, counts[name]) for name, n in after.items()) < 0:
                held ^= {g}
                counts |= after
    # A class with nothing held out gives its smallest group, unless that is all it has.
    if not all(counts.values()):
        for g in sorted(set(range(len(ranked))) - held, key=lambda g: (len(ranked[g]), g)):
            after = counts_after_moving(g)
            if any(counts[n] == 0 for n in after) and all(after[n] < totals[n] for n in after):
                held.add(g)
                counts |= after
    return {i for g in held for i in ranked[g]}
