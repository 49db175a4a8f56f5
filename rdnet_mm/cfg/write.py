"""Write a config as its differences from a base that exists on any machine."""

import os
import re
import site
from collections.abc import Callable, Mapping
from inspect import ismodule
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from mmengine.config import Config

from rdnet_mm.cfg.read import find_config, read_config
from rdnet_mm.cfg.text import render
from rdnet_mm.cfg.walk import nodes, plain
from rdnet_mm.compat.packages import TOOLBOXES
from rdnet_mm.errors import UserError
from rdnet_mm.weights.zoo import CONFIG_DIR


def check_new_file(out: Path) -> None:
    if out.suffix != '.py':
        raise UserError(f'--out {out} must end in .py.')


def portable_bases(source: str, cfg: Config, out: Path) -> list[str]:
    """The `_base_` for a config at `out` to inherit `source`, with no site-packages path."""
    path = find_config(source).resolve()
    if Config._is_lazy_import(str(path)):  # `_base_` cannot name a pure-Python config
        return []
    if match := re.search(rf'/({"|".join(TOOLBOXES)})/\.mim/configs/(.+)', path.as_posix()):
        return [f'{match[1]}::{match[2]}']
    packages = [str(CONFIG_DIR), *site.getsitepackages(), site.getusersitepackages()]
    if not any(path.is_relative_to(Path(folder).resolve()) for folder in packages):
        return [Path(os.path.relpath(path, out.resolve().parent)).as_posix()]
    # A shipped config may change with a release, so inherit only its stock bases. The rest is
    # written out in full.
    return re.findall(r"'(mm\w+::[^']+)'", cfg.text)


def differences(target: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
    """What to assign over `base` to get `target`, apart from keys that only `base` has."""
    changes = {}
    for key, new in target.items():
        old = base.get(key)
        if key == '_scope_' or (key in base and _without_scopes(new) == _without_scopes(old)):
            continue
        if not isinstance(new, Mapping) or key not in base:
            changes[key] = _without_scopes(new)
        elif isinstance(old, Mapping) and _without_scopes(old).keys() <= new.keys():
            changes[key] = differences(new, old)
        else:
            changes[key] = {'_delete_': True, **_without_scopes(new)}
    return changes


def _without_scopes(value: Any) -> Any:
    """`value` as plain data, without the `_scope_` keys that mmengine adds to inherited nodes."""
    value = plain(value)  # a copy
    for node in nodes(value):
        node.pop('_scope_', None)
    return value


def _without_repeats(settings: Mapping[str, Any]) -> str:
    """`settings` as text, in which the data sets share one `data_root` and one `drawn` split."""
    shared = {'data_root': settings['data_root']} if 'data_root' in settings else {}
    if drawn := next(filter(None, (node.get('drawn') for node in nodes(dict(settings)))), None):
        shared['drawn'] = drawn
    text = render({key: value for key, value in settings.items() if key not in shared})
    for key, value in shared.items():
        text = text.replace(render({key: value}).replace(' = ', '=', 1).rstrip(), f'{key}={key}')
    return render(shared) + text


def write_config(
    out: Path, comment: str, bases: list[str], target: Config, prove: Callable[[Config], None]
) -> None:
    """Write `target` to `out`, if `prove` accepts the config that a draft of the file loads as."""
    header = f'# {comment}\n'
    if bases:
        header += render({'_base_': bases[0] if len(bases) == 1 else bases})
    out.parent.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile('w', dir=out.parent, prefix='.draft', suffix='.py') as file:
        draft = Path(file.name)  # beside `out`, where a relative base means the same
        draft.write_text(header, 'utf-8')
        try:
            inherited = Config.fromfile(file.name)._cfg_dict if bases else {}
            settings = {k: v for k, v in target.items() if not (callable(v) or ismodule(v))}
            text = f'{header}\n{_without_repeats(differences(settings, inherited))}'
        except TypeError as error:
            raise UserError(f'The config cannot be written: {error}.') from error
        draft.write_text(text, 'utf-8')
        prove(read_config(file.name))
    out.write_text(text, 'utf-8')
