"""Near-duplicate detection: finds an image that was re-encoded or resized, which changes its pixel digest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import imagehash
import numpy as np
from PIL import Image

from eval.data.images import decode_image

HASH_SIZE = 16  # 256 bits. Re-encoding flips up to 4 of them, and distinct blood smears differ in 28 or more.
MAX_HASH_DISTANCE = 12
THUMBNAIL_SIZE = (64, 64)
MAX_THUMBNAIL_DIFFERENCE = (16, 32, 32)  # in Y, Cb and Cr; JPEG preserves chroma less exactly
MIN_PHOTOGRAPH_ENTROPY = 3.0  # bits per gray pixel; flat-coloured drawings have less


def compute_perceptual_hash(image: Image.Image) -> str:
    """Return the pHash of `image` in hexadecimal."""
    return str(imagehash.phash(image, HASH_SIZE))


class HashIndex:
    """Perceptual hashes, searchable by Hamming distance."""

    def __init__(self, hashes: Sequence[str]) -> None:
        self._words = np.frombuffer(bytes.fromhex("".join(hashes)), np.uint64).reshape(-1, HASH_SIZE**2 // 64)

    def find_similar(self, perceptual_hash: str) -> list[int]:
        """Return the indices of the hashes within `MAX_HASH_DISTANCE` bits of `perceptual_hash`."""
        distances = np.bitwise_count(self._words ^ np.frombuffer(bytes.fromhex(perceptual_hash), np.uint64)).sum(axis=1)
        return [int(index) for index in np.flatnonzero(distances <= MAX_HASH_DISTANCE)]


@dataclass(frozen=True, eq=False)
class ImageSignature:
    """A perceptual hash that finds candidate duplicates, and a thumbnail that confirms them.

    The hash alone is insufficient: two images with a common background can differ in one object and have equal hashes.
    """

    perceptual_hash: str
    thumbnail: np.ndarray
    is_photograph: bool

    @classmethod
    def from_stored(cls, stored: bytes | Path) -> Self:
        """Decode `stored`, a file or its bytes, and compute its signature."""
        image = decode_image(stored)
        thumbnail = np.asarray(image.resize(THUMBNAIL_SIZE, Image.Resampling.BILINEAR).convert("YCbCr"))
        return cls(compute_perceptual_hash(image), thumbnail, image.convert("L").entropy() >= MIN_PHOTOGRAPH_ENTROPY)

    def has_same_content(self, other: ImageSignature) -> bool:
        """Return whether every thumbnail pixel agrees with that of `other` within `MAX_THUMBNAIL_DIFFERENCE`."""
        return bool((np.abs(self.thumbnail.astype(np.int16) - other.thumbnail) <= MAX_THUMBNAIL_DIFFERENCE).all())


def find_duplicates(
    queries: Sequence[ImageSignature], references: Sequence[ImageSignature]
) -> Iterator[tuple[int, int]]:
    """Yield the index of each of `queries` that has a duplicate in `references`, with that duplicate's index."""
    hash_index = HashIndex([signature.perceptual_hash for signature in references])
    for query_index, query in enumerate(queries):
        for known_index in hash_index.find_similar(query.perceptual_hash):
            if query.has_same_content(references[known_index]):
                yield query_index, known_index
                break


def select_distinctive_hashes(signatures: Sequence[ImageSignature], others: Sequence[ImageSignature]) -> list[str]:
    """Return the hashes of `signatures` that identify their image without a thumbnail.

    These are the hashes of photographs that no different image of `signatures` or `others` comes close to.
    """
    references = [*signatures, *others]
    hash_index = HashIndex([signature.perceptual_hash for signature in references])
    return [
        signature.perceptual_hash
        for signature in signatures
        if signature.is_photograph
        and all(
            signature.has_same_content(references[index])
            for index in hash_index.find_similar(signature.perceptual_hash)
        )
    ]
