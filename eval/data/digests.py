"""Pixel digests of each row's image and mask."""

import io
from functools import lru_cache
from itertools import groupby
from pathlib import Path

import pandas as pd
from PIL import Image

from eval.data.images import decode_image, decode_mask
from eval.data.schema import raise_row_errors
from eval.data.source import DataSource, StoredImage
from vlm_count.errors import UserError
from vlm_count.hashing import load_or_compute
from vlm_count.pixels import compute_pixel_digest
from vlm_count.threads import count_usable_cores, map_with_prefetch

MAX_DECODING_THREADS = 8  # each thread holds a full-size decoded image
MIN_ROWS_TO_CACHE = 1000
DIGEST_COLUMNS = ["image", "mask", "mask_error"]


def compute_image_digests(source: DataSource, rows: pd.DataFrame) -> pd.DataFrame:
    """Hash the image and mask of each of `rows`, which are indexed by position in `source`.

    Returns:
        The columns `image`, `mask` and `mask_error`. `mask` is empty for a row whose mask is missing or invalid.

    Raises:
        UserError: If an image is missing or cannot be decoded.
    """
    if source.stamp is None or len(rows) < MIN_ROWS_TO_CACHE:
        return _decode_and_hash(source, rows)
    key = [source.stamp, rows.index.tolist(), DIGEST_COLUMNS]
    return pd.read_parquet(
        io.BytesIO(load_or_compute("picture-digests", key, lambda: _decode_and_hash(source, rows).to_parquet()))
    )


def _decode_and_hash(source: DataSource, rows: pd.DataFrame) -> pd.DataFrame:
    """Decode every image, so that an invalid one is reported before a model loads."""
    groups = groupby(source.read_images(rows.index.to_numpy()), key=lambda pair: pair[0])
    images = ((image, [mask for _, mask in pairs]) for image, pairs in groups)
    workers = min(MAX_DECODING_THREADS, count_usable_cores())
    results = map_with_prefetch(lambda item: _hash_image_and_masks(*item), images, workers, ahead=4 * workers)
    digests = pd.DataFrame([row for result in results for row in result], rows.index, [*DIGEST_COLUMNS, "problem"])
    _compute_mask_digest.cache_clear()  # a file may have changed by the next call
    raise_row_errors(source, digests["problem"][digests["problem"] != ""].to_dict())
    return digests.drop(columns="problem")


def _hash_image_and_masks(stored: StoredImage, masks: list[StoredImage | UserError]) -> list[tuple[str, str, str, str]]:
    """Return the values of `DIGEST_COLUMNS` and the image's error, for each adjacent row with the image `stored`."""
    try:
        if stored is None:
            raise UserError("the image is missing")
        image = decode_image(stored)
    except UserError as error:
        return [("", "", "", str(error))] * len(masks)
    image_digest = compute_pixel_digest(image)
    return [(image_digest, *_validate_mask(mask, image), "") for mask in masks]


def _validate_mask(stored: StoredImage | UserError, image: Image.Image) -> tuple[str, str]:
    """Return the mask's digest and its error message, of which at most one is not empty."""
    if isinstance(stored, UserError):
        return "", str(stored)
    try:
        size, mask = _compute_mask_digest(stored) if stored else (image.size, "")
    except UserError as error:
        return "", str(error)
    if size != image.size:
        return "", f"the mask is {size[0]}×{size[1]}, and its image {image.width}×{image.height}"
    return mask, ""


@lru_cache(maxsize=16)
def _compute_mask_digest(stored: bytes | Path) -> tuple[tuple[int, int], str]:
    mask = Image.fromarray(decode_mask(stored))
    return mask.size, compute_pixel_digest(mask)
