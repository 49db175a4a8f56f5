"""Say what to install when a part of the stack is missing or does not import."""

from importlib import import_module
from importlib.util import find_spec

from rdnet_mm.errors import UserError

TOOLBOXES = ('mmpretrain', 'mmseg', 'mmdet')
_DISTRIBUTIONS = {'mmseg': 'mmsegmentation ftfy regex', 'mmcv': 'mmcv-lite==2.1.0'}


class MissingPackageError(UserError):
    """A package that the command needs is absent or broken."""


def require(*modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise MissingPackageError(
                f'This needs {module}, which is not installed. In the rdnet-mm checkout, run\n'
                '  pip install ".[mm]"\n'
                'or, to keep an OpenMMLab stack that you already have,\n'
                f'  pip install {_DISTRIBUTIONS.get(module, module)}'
            )


def require_toolbox(toolbox: str) -> None:
    require(toolbox)
    try:
        import_module(f'{toolbox}.models')
    except (ImportError, AssertionError) as error:  # they assert on mmcv's version
        raise MissingPackageError(
            f'{toolbox} is installed but does not import: {error}\n'
            'In a new environment, `pip install ".[mm]"` gives a stack that works.'
        ) from error


def require_opencv() -> None:
    try:
        import_module('cv2')
    except ImportError as error:
        raise MissingPackageError(
            f'OpenCV does not import: {error}\nIts default wheel needs a desktop. Run\n'
            '  pip uninstall --yes opencv-python && '
            'pip install --force-reinstall --no-deps opencv-python-headless'
        ) from error


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise MissingPackageError(
                f'This needs {module}. In the rdnet-mm checkout, run `pip install ".[{extra}]"`.'
            )
