"""Overlays, contact sheets, curves and charts. Nothing here needs an mm package."""
