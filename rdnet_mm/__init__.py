"""RDNet and LCFNet for OpenMMLab.

`load` and `train` are the commands `predict` and `train` for Python. To use the parts in another
program's configs, import `rdnet_mm.plugin`.
"""

from rdnet_mm.api import load, train

__all__ = ['load', 'train']
__version__ = '0.1.0'
