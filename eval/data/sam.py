"""SAM masks for rows that have none. They are generated before the VLM loads, and cached."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import SamModel, SamProcessor

from eval.data.images import decode_image
from eval.data.loader import SampleSet
from eval.data.schema import raise_row_errors
from eval.models.checkpoints import MODEL_CONFIG, Checkpoint, find_checkpoint
from eval.models.devices import select_device
from eval.models.loader import translate_load_errors
from vlm_count.errors import UserError
from vlm_count.files import write_atomically
from vlm_count.hashing import compute_digest, get_cache_directory
from vlm_count.terminal import create_progress_bar

METHOD_VERSION = 1
POINTS_PER_BATCH = 32
GRID_SIDE = 16  # of the grid of prompt points, for a row that has no points
MIN_QUALITY = 0.88  # SAM's predicted IoU, for a segment prompted from the grid
MIN_STABILITY = 0.9
MAX_BORDER_FRACTION = 0.05  # of the image border that such a segment may touch
MAX_OBJECT_AREA_FRACTION = 0.35  # of the image; a larger segment is treated as background


def add_sam_masks(samples: SampleSet, sam_model: str, device: str) -> SampleSet:
    """Return `samples` with a mask for each row that has none, from the checkpoint `sam_model` on `device`."""
    raise_row_errors(samples.source, samples.mask_errors)
    checkpoint = find_checkpoint(sam_model, configs=(MODEL_CONFIG,))
    all_points = [point for points in samples.points if points for point in points]
    if all_points and np.max(all_points) <= 1:
        raise UserError("Every point lies between 0 and 1. Give points in pixels, not as fractions of the image.")
    cache_directory = get_cache_directory("masks")
    cache_directory.mkdir(parents=True, exist_ok=True)
    get_sam = cache(lambda: _load_sam(checkpoint, device))
    mask_paths = {}
    with create_progress_bar("Masks", len(samples.rows), "question") as bar:
        for image, image_digest, image_samples in samples.iter_by_image(samples.image_digests.notna()):
            for sample in (sample for sample in image_samples if sample.mask is None):
                key = compute_digest([METHOD_VERSION, checkpoint.content, image_digest, sample.points])
                mask_paths[sample.id] = path = cache_directory / f"{key}.png"
                if not path.is_file():
                    mask = segment_image(*get_sam(), decode_image(image), sample.points)
                    with write_atomically(path) as file:
                        Image.fromarray(mask).save(file, "PNG")
            bar.update(len(image_samples))
    return replace(samples, generated_masks=mask_paths, mask_model=f"{checkpoint.name}@{checkpoint.content}")


def _load_sam(checkpoint: Checkpoint, device: str) -> tuple[Any, Any]:
    with translate_load_errors(checkpoint, remote_code=False):
        model = SamModel.from_pretrained(checkpoint.location, revision=checkpoint.commit, dtype=torch.float32)
        return model.to(select_device(device)), SamProcessor.from_pretrained(
            checkpoint.location, revision=checkpoint.commit
        )


@torch.no_grad()
def segment_image(model: Any, processor: Any, image: Image.Image, points: list[list[float]] | None) -> np.ndarray:
    """Return the boolean [height, width] union of the object segments in `image`.

    Args:
        model: A `SamModel`.
        processor: Its `SamProcessor`.
        image: The RGB image.
        points: An [x, y] in pixels on each object. None prompts with a grid, and keeps every plausible object.
    """
    if points == []:
        return np.zeros((image.height, image.width), dtype=bool)
    steps = (np.arange(GRID_SIDE) + 0.5) / GRID_SIDE
    prompts = points or [[x * image.width, y * image.height] for y in steps for x in steps]
    inputs = processor(image, input_points=[[[point] for point in prompts]], return_tensors="pt")
    embedding = model.get_image_embeddings(inputs["pixel_values"].to(model.device))
    sizes = inputs["original_sizes"], inputs["reshaped_input_sizes"]
    # The image fills only the top left of SAM's square, and masks have a quarter of its resolution.
    height, width = (sizes[1][0] // 4).tolist()
    union = torch.tensor(-1.0, device=model.device)
    for batch in inputs["input_points"].float().to(model.device).split(POINTS_PER_BATCH, dim=1):
        output = model(image_embeddings=embedding, input_points=batch)
        logits, quality = output.pred_masks[0], output.iou_scores[0]  # three proposals per point
        visible = logits[..., :height, :width]
        areas = (visible > 0).float().mean(dim=(2, 3))
        plausible = (areas <= MAX_OBJECT_AREA_FRACTION) if points else _is_plausible_object(visible, quality, areas)
        best_index = torch.where(
            plausible.any(dim=1), quality.masked_fill(~plausible, -torch.inf).argmax(dim=1), areas.argmin(dim=1)
        )
        # A given point does lie on an object, even if none of its proposals is plausible.
        best_logits = logits[torch.arange(len(best_index)), best_index]
        best_logits = best_logits if points else best_logits.masked_fill(~plausible.any(dim=1)[:, None, None], -1.0)
        union = torch.maximum(union, best_logits.amax(dim=0))
    return processor.post_process_masks([union[None, None].cpu()], *sizes)[0][0, 0].numpy()


def _is_plausible_object(logits: torch.Tensor, quality: torch.Tensor, areas: torch.Tensor) -> torch.Tensor:
    """Flag proposals that are confident, stable, small, and clear of the image border, unlike backgrounds."""
    stability = (logits > 1).sum(dim=(2, 3)) / (logits > -1).sum(dim=(2, 3)).clamp(min=1)
    border = torch.cat([logits[..., [0, -1], :].flatten(2), logits[..., [0, -1]].flatten(2)], dim=2)
    is_interior = (border > 0).float().mean(dim=2) < MAX_BORDER_FRACTION
    return (quality >= MIN_QUALITY) & (stability >= MIN_STABILITY) & (areas <= MAX_OBJECT_AREA_FRACTION) & is_interior
