"""The files that a run writes into its work folder, apart from checkpoints and logs."""

import shutil
from functools import partial
from pathlib import Path

import mmengine
from mmengine.dist import barrier, is_main_process
from mmengine.runner import Runner

from rdnet_mm.cfg.inputs import config_inputs, searched_folders
from rdnet_mm.outputs import Outputs, earlier_results, write_result

CURVES = 'curves.png'


def claim_files(runner: Runner, overwrite: bool) -> None:
    """Write the resolved config. Refuse first if the run would replace a file of the user's."""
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
        for file in unrecorded:  # record them now: the new dump will not match the old log
            write_result('train', file, partial(shutil.copyfile, file))
        kind = dump.suffix.lstrip('.')
        text = cfg.pretty_text if kind == 'py' else mmengine.dump(cfg.to_dict(), file_format=kind)
        write_result('train', dump, lambda draft: draft.write_text(text, 'utf-8'))


def _unrecorded_results(runner: Runner, files: list[Path]) -> list[Path]:
    """Those of `files` that release 0.1 or a stock runner wrote. Neither records its outputs.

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
