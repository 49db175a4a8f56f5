"""Measurements of models. Nothing here needs an mm package."""
