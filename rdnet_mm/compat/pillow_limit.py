"""Pillow refuses images over 179 megapixels, such as aerial photos, which OpenCV reads."""

from PIL import Image

from rdnet_mm.data.images import MAX_PIXELS


def patch() -> None:
    # Pillow refuses an image at twice this setting. None means that the user removed the limit.
    if Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)
