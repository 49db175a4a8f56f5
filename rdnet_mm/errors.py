"""The error that the command line prints without a traceback."""

from collections import Counter
from collections.abc import Collection, Iterable
from itertools import islice


class UserError(ValueError):
    """A mistake that the user can fix. The message names the value and the fix."""


def some(names: Collection[object], limit: int = 3) -> str:
    """List the first few of `names`, for a message."""
    more = f' and {len(names) - limit} more' if len(names) > limit else ''
    return ', '.join(map(str, islice(names, limit))) + more


def repeats(values: Iterable[object]) -> list[object]:
    """The values that occur more than once."""
    return [value for value, times in Counter(values).items() if times > 1]
