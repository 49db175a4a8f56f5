"""What a task needs so that `predict` can run its exported graphs: a module called `exported`."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol

from torch import Tensor

from rdnet_mm.tasks import TASKS

#: An exported graph, from normalised images to its outputs.
Run = Callable[[Tensor], Sequence[Tensor]]


class GraphSupport(Protocol):
    #: A model whose layers are a graph, from that and the file's `preprocessing` and
    #: `postprocessing`. It has a `test_cfg`, and the last step of its test pipeline as `pack`.
    Exported: Callable[[Run, Mapping[str, Any], Mapping[str, Any]], Any]

    def postprocessing(self, model: Any) -> dict[str, Any]:
        """The settings that turn the graph's outputs into labels, for the file's metadata."""


def graph_support(task: str) -> GraphSupport | None:
    """The module beside the task's `task.py`, if there is one. It needs the task's toolbox."""
    name = f'{TASKS[task].rpartition(".")[0]}.exported'
    return import_module(name) if find_spec(name) else None
