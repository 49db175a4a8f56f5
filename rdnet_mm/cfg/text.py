"""Write configs as Python text."""

import keyword
import math
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from mmengine.config import Config

WIDTH = 100


def render(settings: Mapping[str, Any]) -> str:
    """Assignments that `Config.fromfile` reads back as `settings`."""
    return ''.join(f'{key} = {_text(value, 0, len(key) + 3)}\n' for key, value in settings.items())


def _text(value: Any, indent: int, used: int, wrap: bool = True) -> str:
    """`value` as Python, on a line with `indent` spaces and `used` more characters before it."""
    if isinstance(value, str):
        # mmengine expands {{…}} in a file's text before Python reads it.
        return repr(value).replace('{{', r'{\x7b').replace('{{', r'{\x7b')
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or type(value) in (bool, int, float):
        return repr(value)
    if isinstance(value, Mapping):
        if all(isinstance(k, str) and k.isidentifier() and not keyword.iskeyword(k) for k in value):
            brackets, items = ('dict(', ')'), [(f'{k}=', v) for k, v in value.items()]
        else:
            brackets, items = ('{', '}'), [(f'{_text(k, 0, 0)}: ', v) for k, v in value.items()]
    elif isinstance(value, list | tuple):
        brackets = ('[', ']') if isinstance(value, list) else ('(', ')')
        items = [('', item) for item in value]
    else:
        raise TypeError(f'a config file cannot hold {value!r}')

    flat = [label + _text(item, 0, 0, wrap=False) for label, item in items]
    opening, closing = brackets
    lone_comma = ',' if opening == '(' and len(flat) == 1 else ''  # a tuple of one item
    line = opening + ', '.join(flat) + lone_comma + closing
    if not wrap or indent + used + len(line) < WIDTH:
        return line
    inner = indent + 4
    if opening in '[(' and not any(isinstance(v, Mapping | list | tuple) for v in value):
        rows = ['']
        for item in flat:
            if rows[-1] and inner + len(rows[-1]) + len(item) + 2 > WIDTH:
                rows.append('')
            rows[-1] = f'{rows[-1]} {item},'.lstrip()
    else:
        rows = [f'{label}{_text(item, inner, len(label))},' for label, item in items]
    return '\n'.join([opening, *(' ' * inner + row for row in rows), ' ' * indent + closing])


class QuickConfig(Config):
    """A config whose `pretty_text` skips yapf, which is slow. The runner reads that text often."""

    @classmethod
    def copy_of(cls, cfg: Config | dict[str, Any]) -> 'QuickConfig':
        """A deep copy of `cfg` that keeps its file name, its source text and its imports."""
        original, copy = cfg if isinstance(cfg, Config) else Config(cfg), cls()
        copy.__setstate__(deepcopy(original.__getstate__()))
        return copy

    @property
    def pretty_text(self) -> str:
        try:
            return render(self._cfg_dict)
        except TypeError:  # a pure-Python config, which holds classes
            return super().pretty_text
