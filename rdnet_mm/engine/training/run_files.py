"""The files that a run writes into its work folder, apart from checkpoints and logs."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

import mmengine
from mmengine.dist import barrier, is_main_process
from mmengine.runner import Runner

from rdnet_mm.cfg.inputs import config_inputs, searched_folders
from rdnet_mm.outputs import Outputs, earlier_results, write_result

CURVES = 'curves.png'


def claim_files(runner: Runner, overwrite: bool) -> None:
    """Refuse to replace what is not this command's own, then write the resolved config."""
    folder, cfg = Path(runner.work_dir).resolve(), runner.cfg
    dump = folder / (Path(cfg.filename).name if cfg.filename else f'{runner.timestamp}.py')
    if dump.exists() and any(p.is_file() and dump.samefile(p) for p in config_inputs(cfg)):
        dump = dump.with_name(f'{dump.stem}_resolved{dump.suffix}')
    files = [dump, folder / CURVES]
    unrecorded = _unrecorded_results(runner, files)
    Outputs('train', files=unrecorded, inputs=config_inputs(cfg), overwrite=True)
    others = [file for file in files if file not in unrecorded]
    inputs, searched = config_inputs(cfg), searched_folders(cfg)
    Outputs('train', files=others, inputs=inputs, searched=searched, overwrite=overwrite)
    barrier()
    if is_main_process():
        for file in unrecorded:  # the new dump takes away the evidence, so record them now
            write_result('train', file, partial(shutil.copyfile, file))
        text = cfg.pretty_text if dump.suffix == '.py' else _data_text(cfg, dump.suffix)
        write_result('train', dump, lambda draft: draft.write_text(text, 'utf-8'))


def _data_text(cfg: Any, suffix: str) -> str:
    return mmengine.dump(cfg.to_dict(), file_format=suffix.lstrip('.'))


def _unrecorded_results(runner: Runner, files: list[Path]) -> list[Path]:
    """Those of `files` that a run which kept no record left, as release 0.1 and stock runners do.

    Such a run printed its resolved config into its log, which shows whether that file was edited.
    """
    folder = files[0].parent
    unrecorded = [file for file in files if file.is_file() and not earlier_results('train', file)]
    if not unrecorded:
        return []
    logs = [log.read_bytes() for log in folder.glob('*/*.log') if log.stem != runner.timestamp]
    dumps = [
        file
        for file in folder.glob('*.py')
        if not earlier_results('train', file)
        and any(b'Config:\n' + file.read_bytes() + b'\n' in log for log in logs)
    ]
    return [file for file in unrecorded if file in dumps or (dumps and file.name == CURVES)]
