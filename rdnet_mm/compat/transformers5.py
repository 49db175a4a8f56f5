"""With transformers 5 installed, mmpretrain's multimodal models stop every toolbox importing."""

import sys
from importlib.machinery import PathFinder
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec, module_from_spec
from pathlib import Path

NAME = 'mmpretrain.utils.dependency'


def patch() -> None:
    try:
        major = int(version('transformers').partition('.')[0])
    except PackageNotFoundError:
        return
    package = find_spec('mmpretrain')
    if major < 5 or package is None or package.origin is None:
        return
    if NAME not in sys.modules:
        # Importing mmpretrain would already read `WITH_MULTIMODAL`, so load only this module.
        spec = PathFinder.find_spec(NAME, [str(Path(package.origin).with_name('utils'))])
        assert spec is not None and spec.loader is not None
        sys.modules[NAME] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[NAME])
    vars(sys.modules[NAME])['WITH_MULTIMODAL'] = False
