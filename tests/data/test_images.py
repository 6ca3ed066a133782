"""Image and mask decoding: colour modes, bit depths, transparency and EXIF orientation."""

import io
import zlib

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import putchunk

from eval.data.images import decode_image, decode_mask
from tests.helpers.engine import encode_image
from vlm_count.errors import UserError


@pytest.mark.parametrize(
    ("mode", "image_format"), [("P", "PNG"), ("L", "JPEG"), ("CMYK", "JPEG"), ("LA", "PNG"), ("I;16", "PNG")]
)
def test_decode_image_preserves_tones(mode, image_format):
    image, stored = Image.new("RGB", (32, 16), (153, 153, 153)), io.BytesIO()
    image.paste("black", (0, 0, 16, 16))
    image_16_bit = Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257)
    (image_16_bit if mode == "I;16" else image.convert(mode)).save(stored, image_format)
    assert np.abs(np.asarray(decode_image(stored.getvalue())).astype(int) - np.asarray(image)).max() < 4


@pytest.mark.parametrize(
    ("mode", "background", "foreground"), [("L", 0, 1), ("RGB", "black", (0, 0, 1)), ("RGBA", 0, (0, 0, 0, 255))]
)
def test_decode_mask_handles_color_modes(mode, background, foreground):
    mask = Image.new(mode, (2, 1), background)
    mask.putpixel((1, 0), foreground)
    assert decode_mask(encode_image(mask)).tolist() == [[False, True]]


def encode_pixels(pixels, image_format="TIFF", **options):
    stored = io.BytesIO()
    Image.fromarray(pixels).save(stored, image_format, **options)
    return stored.getvalue()


GRAYS = np.array([[0, 60, 153, 255]], dtype=np.uint8)


@pytest.mark.parametrize(
    ("dtype", "white"),
    [("u2", 255), ("u2", 1023), ("u2", 4095), ("u2", 65535), ("i4", 4095), ("f4", 1), ("f4", 255), ("f4", 2**-10)],
)
def test_high_bit_depth_preserves_grays(dtype, white):
    stored = encode_pixels((GRAYS / 255 * white).astype(dtype))
    assert np.abs(np.asarray(decode_image(stored).convert("L")).astype(int) - GRAYS).max() <= 1
    assert decode_mask(stored).tolist() == [[False, True, True, True]]


def test_dark_16_bit_color_is_rejected():
    def encode_16_bit_png(value):
        stored = io.BytesIO(b"\x89PNG\r\n\x1a\n")
        stored.seek(8)
        putchunk(stored, b"IHDR", (1).to_bytes(4) * 2 + bytes([16, 2, 0, 0, 0]))
        putchunk(stored, b"IDAT", zlib.compress(b"\0" + value.to_bytes(2) * 3))
        putchunk(stored, b"IEND", b"")
        return stored.getvalue()

    assert decode_image(encode_16_bit_png(65535)).getpixel((0, 0)) == (255, 255, 255)
    with pytest.raises(UserError, match="16-bit colour"):
        decode_image(encode_16_bit_png(4095))


def test_heic_is_decoded_upright():
    exif, pixels = Image.Exif(), np.zeros((32, 64, 3), dtype=np.uint8)
    exif[0x0112], pixels[:, :32] = 6, 255  # to be turned clockwise, so the white left half goes on top
    image = decode_image(encode_pixels(pixels, "HEIF", exif=exif.tobytes()))
    assert (image.size, image.getpixel((16, 8))[0] > 240, image.getpixel((16, 56))[0] < 15) == ((32, 64), True, True)


def test_transparent_pixels_become_white():
    image = Image.new("RGBA", (2, 1))
    image.putpixel((0, 0), (0, 0, 0, 255))
    assert np.asarray(decode_image(encode_image(image))).tolist() == [[[0, 0, 0], [255, 255, 255]]]


def test_exif_rotates_image_and_mask(tmp_path):
    image, exif = Image.new("L", (4, 2)), Image.Exif()
    image.putpixel((0, 0), 255)
    exif[0x0112] = 6
    image.save(tmp_path / "rotated.png", exif=exif)
    stored = (tmp_path / "rotated.png").read_bytes()
    assert decode_image(stored).convert("L").getbbox() == Image.fromarray(decode_mask(stored)).getbbox() == (1, 0, 2, 1)
