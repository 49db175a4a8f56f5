"""Object detection and instance segmentation, on mmdet."""
