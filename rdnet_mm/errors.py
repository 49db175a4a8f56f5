"""The error that the command line prints without a traceback."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice


class UserError(ValueError):
    """A mistake that the user can fix. The message names the value and the fix."""


@contextmanager
def refusing(reason: str) -> Iterator[None]:
    """Turn any error from another library's model into a `UserError` that starts with `reason`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        detail = str(error).strip().partition('\n')[0]
        raise UserError(f'{reason}: {type(error).__name__}: {detail}') from error


def some(names: Collection[object], limit: int = 3) -> str:
    """List the first few of `names`, for a message."""
    more = f' and {len(names) - limit} more' if len(names) > limit else ''
    return ', '.join(map(str, islice(names, limit))) + more


def repeats(values: Iterable[object]) -> list[object]:
    """The values that occur more than once."""
    return [value for value, times in Counter(values).items() if times > 1]
