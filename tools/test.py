#!/usr/bin/env python
"""The same as `rdnet-mm test`."""

import sys

from rdnet_mm.cli import main

if __name__ == '__main__':
    main(['test', *sys.argv[1:]])
