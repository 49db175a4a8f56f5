"""Image classification, on mmpretrain."""
