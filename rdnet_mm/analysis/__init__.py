"""Measurements of models, and their plots. Nothing here needs an mm package."""
