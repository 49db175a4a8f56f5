"""Train several backbones on one config's data, split and recipe, each run in its own process."""

import hashlib
import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.config import Config

from rdnet_mm.authoring.swap import swap
from rdnet_mm.authoring.trial import prove
from rdnet_mm.cfg.inputs import config_inputs, searched_folders
from rdnet_mm.cfg.overrides import set_pretrained
from rdnet_mm.cfg.text import QuickConfig
from rdnet_mm.cfg.walk import is_pretrained, nodes, plain
from rdnet_mm.compat.noise import quiet
from rdnet_mm.engine.check import check_files
from rdnet_mm.engine.training.signals import Stopped, StopRequest
from rdnet_mm.errors import UserError, repeats, some
from rdnet_mm.experiments import run_record
from rdnet_mm.outputs import Outputs, walk, write_result
from rdnet_mm.weights.sources import REMOTE, fetch

RESULTS, FIGURE, SETTINGS = 'results.json', 'comparison.png', 'settings.json'


@dataclass(frozen=True)
class Candidate:
    """One backbone in a comparison. `folder` holds its config and a work folder for each seed."""

    name: str
    cfg: Config
    folder: Path

    @property
    def config_file(self) -> Path:
        return self.folder / 'config.py'

    def work_dir(self, seed: int) -> Path:
        return self.folder / f'seed_{seed}'

    def record(self, seed: int) -> dict[str, Any] | None:
        """What `RunRecordHook` wrote, or None if the run has not finished."""
        file = self.work_dir(seed) / run_record.RECORD
        return _read_json(file) if file.is_file() else None


def prepare(
    cfg: Config, names: Sequence[str], out: Path, pretrained: bool, overwrite: bool
) -> list[Candidate]:
    """Write each backbone's config into `out`, once all is known to be in order."""
    if twice := repeats(names):
        raise UserError(f'--backbones names {some(twice)} twice.')
    for key in 'train_cfg', 'val_cfg', 'val_dataloader':
        if cfg.get(key) is None:
            raise UserError(f'A comparison trains and validates, and the config has no `{key}`.')
    folders = [out / name.replace('/', '_') for name in names]
    files = [out / RESULTS, out / FIGURE, out / SETTINGS, *(f / 'config.py' for f in folders)]
    inputs, searched = config_inputs(cfg), searched_folders(cfg)
    Outputs('compare', files=files, inputs=inputs, searched=searched, overwrite=overwrite)
    candidates = [
        Candidate(name, _config_with(cfg, name, pretrained), folder)
        for name, folder in zip(names, folders, strict=True)
    ]
    settings = _checked_settings(candidates, out)
    for candidate in candidates:
        _fetch_weights(candidate.cfg)
    out.mkdir(parents=True, exist_ok=True)
    write_text(out / SETTINGS, json.dumps(settings, indent=1))
    for candidate in candidates:
        # Written in full, so that an edit of the original cannot reach the runs still to come.
        candidate.folder.mkdir(exist_ok=True)
        write_text(candidate.config_file, QuickConfig.copy_of(candidate.cfg).pretty_text)
    return candidates


def _config_with(original: Config, name: str, pretrained: bool) -> Config:
    try:
        with quiet():
            cfg, _ = swap(original, name, keep_optimizer=True)
            prove(cfg)
    except UserError as error:
        raise UserError(f'Cannot train the config with {name}: {error}') from error
    if not pretrained:
        set_pretrained(cfg, 'none')
        _unfreeze(cfg.model.backbone)
    check_files(cfg, ('train', 'val'))
    # Filling the GPU would give each backbone other BatchNorm statistics, and the same peak memory.
    (cfg.get('auto_loader') or {}).pop('batch_size', None)
    if saver := cfg.get('default_hooks', {}).get('checkpoint'):
        saver.pop('out_dir', None)  # every backbone's seed_0 would share one folder there
    return cfg


def _unfreeze(backbone: Any) -> None:
    """Frozen layers would keep their random weights, and frozen BatchNorm would not normalise."""
    for key, off in ('frozen_stages', -1), ('norm_eval', False):
        if key in backbone:
            backbone[key] = off
    if backbone.get('norm_cfg'):
        backbone.norm_cfg.pop('requires_grad', None)


def _fetch_weights(cfg: Config) -> None:
    """Download now, so that a failure does not come after hours of other runs."""
    for node in nodes(cfg.model):
        if is_pretrained(node) and str(node.get('checkpoint')).startswith(REMOTE):
            fetch(node['checkpoint'])


def _checked_settings(candidates: Sequence[Candidate], out: Path) -> dict[str, Any]:
    """What each backbone's runs in `out` are trained with. Refuses runs that had other settings."""
    settings = _read_json(out / SETTINGS) if (out / SETTINGS).is_file() else {}
    data = _data_checksum(candidates[0].cfg, out)
    for candidate in candidates:
        now = {key: repr(plain(value)) for key, value in candidate.cfg._cfg_dict.items()}
        now = {key: _checksum(text) for key, text in now.items()} | {"the data's files": data}
        then, settings[candidate.name] = settings.get(candidate.name), now
        begun = (f for name in ('*.pth', run_record.RECORD) for f in candidate.folder.rglob(name))
        if then != now and any(begun):
            changed = [
                key for key in {**now, **(then or {})} if now.get(key) != (then or {}).get(key)
            ]
            reason = f'{some(changed, 5)} changed since' if then else 'their settings are unknown'
            raise UserError(
                f'{candidate.folder} holds earlier runs, and {reason}. They cannot be compared '
                'with new ones. Undo the change, or pass another `--out`.'
            )
    return settings


def _data_checksum(cfg: Config, out: Path) -> str:
    """Changes when a file of the data is added, removed or renamed, or changes its size."""
    loaders = Config({key: cfg[key] for key in ('train_dataloader', 'val_dataloader')})

    def files() -> Iterator[Path]:
        for path in dict.fromkeys(map(Path.resolve, config_inputs(loaders))):
            yield from map(Path, walk(path, ('.',))) if path.is_dir() else [path]

    ours = out.resolve()
    sizes = {f: f.stat().st_size for f in files() if f.exists() and not f.is_relative_to(ours)}
    return _checksum(repr(sorted(sizes.items())))


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def train_all(candidates: Sequence[Candidate], seeds: int) -> None:
    """Run what is left, seed by seed, so that a stopped comparison has every backbone in it."""
    runs = [(candidate, seed) for seed in range(seeds) for candidate in candidates]
    for number, (candidate, seed) in enumerate(runs, start=1):
        title = f'Run {number} of {len(runs)}: {candidate.name}, seed {seed}'
        if candidate.record(seed):
            print(f'{title}, has already finished.')
            continue
        print(f'\n{title}', flush=True)
        folder = candidate.work_dir(seed)
        options = ['--work-dir', str(folder), '--seed', str(seed), '--launcher', 'none', '--resume']
        options += '--cfg-options', f'default_hooks.record.type={run_record.__name__}.RunRecordHook'
        if status := run_command('train', str(candidate.config_file), *options):
            raise UserError(
                f'{title}, ended with status {status}. Its log is in {folder}. The same command '
                'goes on from there.'
            )


def run_command(*arguments: str) -> int:
    """Run `rdnet-mm` in a new process. At a signal, let it save its run, and then stop too."""
    with (
        StopRequest() as stop,
        subprocess.Popen([sys.executable, '-m', 'rdnet_mm', *arguments]) as child,
    ):
        try:
            while child.poll() is None and not stop.number:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(0.2)
            child.terminate()  # this does nothing if it has finished
            child.wait()
        finally:
            child.kill()
    if stop.number:
        print('The comparison has stopped. The same command goes on from here.', file=sys.stderr)
        raise Stopped(stop.number)
    return child.returncode


def write_text(path: Path, text: str) -> None:
    write_result('compare', path, lambda draft: draft.write_text(text, 'utf-8'))


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f'{path} is damaged: {error}. Restore it, or remove it.') from error
