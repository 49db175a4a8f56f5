"""Check and time every fast op on one device, for `rdnet-mm doctor`."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from rdnet_mm.ops.checking import Verdict, check, check_kernel
from rdnet_mm.ops.registry import fast_ops


@dataclass(frozen=True)
class Row:
    """The result for one form of one op. `str(row)` is a line of the report."""

    name: str
    is_kernel: bool
    verdict: Verdict

    @property
    def is_safe(self) -> bool:
        """A faulty kernel is safe, since the torch form replaces it. A faulty torch form is not."""
        return self.is_kernel or not self.verdict.problem

    def __str__(self) -> str:
        problem, error = self.verdict.problem, self.verdict.error
        form, rival = ('Triton', 'torch') if self.is_kernel else ('torch', 'reference')
        times = self.verdict.seconds, self.verdict.rival_seconds
        own, other = ('' if seconds is None else f'{1e3 * seconds:.2f}' for seconds in times)
        if problem is None:
            result = 'ok'
        elif self.is_kernel:
            result = f'not used: it {problem}'
        else:
            result = f'WRONG: it {problem}. Set RDNET_MM_FAST=never, and please report this'
        shown = '' if error is None else f'{error:.0e}'
        return f'{self.name:24}{form:8}{shown:>8}{own:>9}{rival:>11}{other:>9}  {result}'


def check_fast_paths(device: torch.device, dtype: torch.dtype) -> Iterator[Row]:
    for name, op in fast_ops().items():
        yield Row(name, False, check(op, op.torch_form, op.reference, device, dtype))
        if op.kernel_form and device.type == 'cuda' and dtype in op.dtypes:
            yield Row(name, True, check_kernel(op, device, dtype))
