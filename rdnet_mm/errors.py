"""The error that the command line prints without a traceback."""

from collections.abc import Collection
from itertools import islice


class UserError(ValueError):
    """A mistake that the user can put right. The message names the value and the fix."""


def some(names: Collection[str], limit: int = 3) -> str:
    """List the first few of `names`, for a message."""
    more = f' and {len(names) - limit} more' if len(names) > limit else ''
    return ', '.join(islice(names, limit)) + more
