"""Silence the toolboxes' prints, logs and warnings, such as while a model is built for a check."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from io import StringIO


@contextmanager
def quiet() -> Iterator[None]:
    with warnings.catch_warnings(), redirect_stdout(StringIO()):
        warnings.simplefilter('ignore')
        before = logging.root.manager.disable
        _disable_logs(logging.ERROR)
        try:
            yield
        finally:
            _disable_logs(before)


def _disable_logs(level: int) -> None:
    from mmengine.logging import MMLogger

    logging.disable(level)
    # `logging` does not know mmengine's loggers, so it leaves their cache of enabled levels stale.
    for logger in MMLogger._instance_dict.values():
        logger._cache.clear()
