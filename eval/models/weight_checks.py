"""Validation of a checkpoint's tensors against its model, for which transformers only logs a warning."""

import math
import re
from typing import Any

from eval.models.checkpoints import Checkpoint
from eval.models.converters import SERVER_HINT
from vlm_count.errors import UserError

# Tensors that take no part in greedy decoding: derived buffers, and the heads for reinforcement learning, speculative
# decoding and contrastive pooling.
INFERENCE_IRRELEVANT_KEY = re.compile(r"(^|\.)(inv_freq|position_ids|v_head|value_head|mtp|vision_\w+\.head)(\.|$)")


def create_empty_tensor_error(origin: str, key: str) -> UserError:
    """Return the error for the tensor `key`, which has no elements in the file or checkpoint `origin`."""
    return UserError(
        f"{origin} has an empty tensor for {key}. DeepSpeed ZeRO-3 saves such placeholders unless it gathers the "
        "parameters first. Rebuild the weights with zero_to_fp32.py, or save them again with "
        "stage3_gather_16bit_weights_on_model_save=true."
    )


def check_loading_report(checkpoint: Checkpoint, report: dict[str, Any], is_original: bool = False) -> None:
    """Raise `UserError` if a weight is empty, missing or of the wrong shape, or if a saved tensor was not loaded.

    Args:
        checkpoint: The checkpoint whose tensors were loaded.
        report: transformers' loading info, with `missing_keys`, `mismatched_keys` and `unexpected_keys`.
        is_original: Whether the checkpoint is in an original format, whose original code could use any of its tensors.
    """
    name = checkpoint.location
    if empty := [key for key, saved_shape, _ in report["mismatched_keys"] if math.prod(saved_shape) == 0]:
        raise create_empty_tensor_error(name, min(empty))
    unused = [key for key in report["unexpected_keys"] if is_original or not INFERENCE_IRRELEVANT_KEY.search(key)]
    if missing := report["missing_keys"]:
        advice = "Download or save it again."
        if unused:
            advice = f"It has {len(unused)} tensors under names that the model does not have, such as {min(unused)}."
        raise UserError(f"{name} lacks {len(missing)} of its model's weights, such as {min(missing)}. {advice}")
    if mismatched := report["mismatched_keys"]:
        key, saved_shape, expected_shape = min(mismatched)
        raise UserError(
            f"{len(mismatched)} weights of {name} do not fit its config, such as {key}, whose shape is "
            f"{list(saved_shape)} and not {list(expected_shape)}. Check that the config belongs to these weights."
        )
    if unused:
        advice = "Without them it is not the model that was trained. If they do not affect its replies, remove them."
        raise UserError(
            f"{name} has {len(unused)} weights that match no parameter of the model, such as {min(unused)}. "
            f"{SERVER_HINT if is_original else advice}"
        )
