"""Find what a result depends on, from its autograd graph."""

from typing import Any

from torch import Tensor


def operations(*results: Tensor) -> set[Any]:
    """The nodes of the autograd graph that lead to `results`."""
    seen, pending = set(), [x.grad_fn for x in results]
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen.add(step)
            pending += [before for before, _ in step.next_functions]
    return seen


def leaves(*results: Tensor) -> set[Tensor]:
    """The parameters and inputs that would get a gradient from `results`."""
    return {step.variable for step in operations(*results) if hasattr(step, 'variable')}
