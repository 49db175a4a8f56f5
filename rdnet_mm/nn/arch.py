"""What the architecture tables have in common."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

from rdnet_mm.errors import UserError

Arch = TypeVar('Arch')


def resolve_arch(arch: str | Mapping[str, Any] | Arch, table: Mapping[str, Arch]) -> Arch:
    """Look up a size by name, or apply a dict's changes to the size that its `base` names.

    `base` defaults to the table's first size.
    """
    if isinstance(arch, str):
        if arch not in table:
            raise UserError(f'arch={arch!r} is unknown. Use one of {", ".join(table)}, or a dict.')
        return table[arch]
    if not isinstance(arch, Mapping):
        return arch
    changes = {key: tuple(v) if isinstance(v, list) else v for key, v in arch.items()}
    changes.pop('_delete_', None)  # mmengine leaves it in where there was nothing to delete
    base: Any = resolve_arch(changes.pop('base', next(iter(table))), table)
    known = [field.name for field in fields(base)]
    if unknown := sorted(changes.keys() - known):
        raise UserError(f'arch has no {unknown[0]!r}. Its keys are base, {", ".join(known)}.')
    return replace(base, **changes)


def check_per_stage(arch: object, *names: str) -> None:
    """Require each of the fields `names` to hold one positive integer for each of four stages."""
    for name in names:
        values = getattr(arch, name)
        has_four = isinstance(values, tuple) and len(values) == 4
        if not (has_four and all(isinstance(value, int) and value > 0 for value in values)):
            raise UserError(f'arch.{name}={values!r} must be four positive integers (per stage).')
