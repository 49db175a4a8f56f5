"""Data sets as they lie on disk. Nothing here needs an mm package."""
