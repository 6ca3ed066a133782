"""Token geometry against the real processors and the real order of a model's image features."""

import numpy as np
import pytest
from PIL import Image

from eval.config import PromptSettings
from eval.models.architectures import compute_token_views
from eval.models.geometry import Grid, compute_mask_coverage
from eval.models.processor import PromptProcessor
from tests.helpers.formulas import disable_vision_attention, measure_token_changes
from tests.helpers.tiny_models import TILING_VARIANTS, WITH_IMAGE_KEYS, create_tiny_model

CASES = [
    *((family, {}) for family in WITH_IMAGE_KEYS),
    *TILING_VARIANTS,
    ("qwen2_5_vl", {"size": {"shortest_edge": 3136, "longest_edge": 12000}}),
]
OBJECT_POSITIONS = [((420, 200), (0.36, 0.2)), ((230, 390), (0.8, 0.61)), ((300, 250), (0.7, 0.85))]


def compute_box_coverage(image_info, size, box):
    mask = Image.new("1", size)
    mask.paste(1, box)
    return compute_mask_coverage(compute_token_views(image_info), np.asarray(mask))


@pytest.mark.parametrize(("size", "centre"), OBJECT_POSITIONS)
@pytest.mark.parametrize(("family", "arguments"), CASES)
def test_object_tokens_match_receptive_fields(family, arguments, size, centre):
    model, processor = create_tiny_model(family)
    prompt_processor = PromptProcessor(processor, model.config, PromptSettings(processor_args=arguments))
    x, y = int(size[0] * centre[0]), int(size[1] * centre[1])
    change = measure_token_changes(
        disable_vision_attention(model), prompt_processor, size, (x - 12, y - 12, x + 12, y + 12)
    )
    image_info = prompt_processor.process_image(Image.new("RGB", size), ["?"]).image_info
    _, on_object = compute_box_coverage(image_info, size, (x - 12, y - 12, x + 12, y + 12))
    near, _ = compute_box_coverage(
        image_info, size, (x - 26, y - 26, x + 26, y + 26)
    )  # resizing blurs the object's edge
    assert on_object.sum() >= len(compute_token_views(image_info))
    assert (change[on_object] > 0.1 * change.max()).all()
    assert (change[near == 0] < 0.1 * change.max()).all()
    assert (near == 0).mean() > 0.5


def test_onevision_downscales_large_grid():
    model, processor = create_tiny_model("llava_onevision")
    model.config.vision_aspect_ratio = processor.vision_aspect_ratio = "anyres_max_2"
    prompt_processor, size, box = (
        PromptProcessor(processor, model.config, PromptSettings()),
        (300, 290),
        (190, 65, 235, 110),
    )
    change = measure_token_changes(disable_vision_attention(model), prompt_processor, size, box)
    covered, _ = compute_box_coverage(
        prompt_processor.process_image(Image.new("RGB", size), ["?"]).image_info, size, box
    )
    assert len(covered) == 16 + 5 * 6
    assert change[16:].argmax() == covered[16:].argmax()


def test_on_object_uses_threshold_or_largest_part():
    mask = np.zeros((20, 40), dtype=bool)
    mask[:2, 9:12] = True  # small, and mostly in the second token
    mask[10:, 25:32] = True  # half of one token and a fifth of the next
    covered, on_object = compute_mask_coverage([[Grid(2, 4)]], mask)
    assert covered.tolist() == pytest.approx([0.02, 0.04, 0, 0, 0, 0, 0.5, 0.2])
    assert np.flatnonzero(on_object).tolist() == [1, 6, 7]
