"""Semantic segmentation, on mmseg."""
