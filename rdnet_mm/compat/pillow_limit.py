"""Pillow refuses images over 179 megapixels, and PNGs with 1 MB of metadata. OpenCV reads both."""

from PIL import Image, PngImagePlugin

from rdnet_mm.data.images import MAX_PIXELS


def patch() -> None:
    # Pillow refuses an image at twice this setting. None means that the user removed the limit.
    if Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)
    # One chunk, such as a colour profile, may take all that Pillow allows for a whole file.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
