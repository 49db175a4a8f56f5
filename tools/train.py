#!/usr/bin/env python
"""The same as `rdnet-mm train`."""

import sys

from rdnet_mm.cli import main

if __name__ == '__main__':
    main(['train', *sys.argv[1:]])
