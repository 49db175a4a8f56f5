"""A spawned data worker imports a toolbox as it unpickles its data set, so it must patch first."""

import multiprocessing
from collections.abc import Callable


class _CallWhenUnpickled:
    def __init__(self, function: Callable[[], None]) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return self.function, ()


def run_first_in_children(function: Callable[[], None]) -> None:
    # Each child process inherits this dict, and it is pickled ahead of the child's arguments.
    inherited = vars(multiprocessing.current_process())['_config']
    inherited['rdnet_mm'] = _CallWhenUnpickled(function)
