"""Encode and hash the exact pixels of an image."""

import hashlib
import io

from PIL import Image


def encode_png(image: Image.Image) -> bytes:
    """Return `image` as the content of a PNG file."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def compute_pixel_digest(image: Image.Image) -> str:
    """Hash the mode, size and pixels of `image`, so that its file format does not matter."""
    digest = hashlib.sha256(f"{image.mode}{image.size}".encode())
    digest.update(image.tobytes())
    return digest.hexdigest()[:32]
