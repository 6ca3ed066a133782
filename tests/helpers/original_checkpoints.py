"""Small random-weight checkpoints in their authors' original formats, and the test inputs for them.

Each directory in tests/originals/checkpoints has a config, the weight shapes that the original code has for it, and the
outputs of that code. docs/reference/models.md names the code. The vocabularies were trained on a few sentences.
"""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

FIXTURES_DIRECTORY = Path(__file__).parents[1] / "originals"
TOKENIZERS = {
    "internvl2_5-internlm2": "internlm2",
    "internvl3-internlm3": "internlm3",
    "internvl3-qwen2": "qwen",
    "internvl3_5-qwen3": "qwen",
    "internvl3_5-qwen3_moe": "qwen",
    "kimi-vl": "moonshot",
}
# Size, question, system prompt. They cover one tile, a grid of tiles, padding, downscaling, and no image.
CASES = [
    ((56, 56), "Count the number of objects.", None),
    ((170, 95), "  How many  BLACK circles? They're 1234,\n\n是多少 é 🙂 ", None),
    ((150, 230), "Count the circles. Answer in {curly} brackets.", "Be brief."),
    (None, "How many objects are there?", None),
]
STORED_PIXELS, STORED_POSITIONS = slice(None, None, 61), slice(-3, None)


def create_noise_image(size):
    return Image.fromarray(np.random.RandomState(size).randint(0, 256, (*size[::-1], 3), dtype=np.uint8))


def create_random_weight(name, shape):
    """Return large values that vary even in norms and biases, so that a wrongly mapped weight changes the logits."""
    normal = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    is_matrix = len(shape) in (2, 4)
    is_scale = len(shape) == 1 and not name.endswith("bias")
    return (1.2 * normal / np.prod(shape[1:]) ** 0.5 if is_matrix else is_scale + 0.3 * normal).astype("f4")


def save_original(name, directory):
    fixture_directory = FIXTURES_DIRECTORY / "checkpoints" / name
    shutil.copytree(FIXTURES_DIRECTORY / "tokenizers" / TOKENIZERS[name], directory)
    for config in fixture_directory.glob("*config.json"):
        shutil.copy(config, directory)
    shapes = json.loads((fixture_directory / "shapes.json").read_bytes())
    weights = {weight: create_random_weight(weight, shape) for weight, shape in shapes.items()}
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    return directory
