"""Content digests, and a cache of results in the Hugging Face assets directory."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from vlm_count.files import write_atomically


def compute_digest(value: object) -> str:
    """Return 32 hexadecimal digits of the SHA-256 of the JSON `value`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def get_cache_directory(kind: str) -> Path:
    """Return the directory of the cached results of one `kind`."""
    return Path(constants.HF_ASSETS_CACHE, "vlm-count", kind)


def get_file_stamp(path: Path) -> list[object]:
    """Return a value that changes whenever the file at `path` does: unlike mtime, ctime cannot be set back."""
    stat = path.stat()
    return [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def load_or_compute(kind: str, key: object, compute: Callable[[], bytes]) -> bytes:
    """Return the cached result of `kind` for `key`, or call `compute` and cache its result."""
    path = get_cache_directory(kind) / compute_digest(key)
    if path.is_file():
        return path.read_bytes()
    content = compute()
    with suppress(OSError):  # a read-only cache only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as file:
            file.write(content)
    return content
