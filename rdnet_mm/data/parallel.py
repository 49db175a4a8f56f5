"""Map over files with threads, which works because image codecs release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

T = TypeVar('T')
R = TypeVar('R')


def parallel_map(
    function: Callable[[T], R], items: Iterable[T], prefetch: int, max_threads: int = 8
) -> Iterator[R]:
    """Like `map`, but computes up to `prefetch` results in advance, on threads."""
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(min(prefetch, max_threads)) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > prefetch:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def map_with_progress(function: Callable[[T], R], items: Sequence[T], title: str) -> list[R]:
    """`parallel_map` on every core, with a progress bar. Chunks keep the cost per item low."""
    chunks, cores = (items[i : i + 64] for i in range(0, len(items), 64)), os.cpu_count() or 1
    done = parallel_map(lambda chunk: list(map(function, chunk)), chunks, 2 * cores, cores)
    results = (result for chunk in done for result in chunk)
    return list(tqdm(results, title, len(items), unit='file', disable=None, leave=False))
