"""The model family registry, the decoder's layer structure, and the slot of each prompt token."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from eval.compat import get_layer_types_and_kwargs
from eval.config import CacheMode
from eval.models import geometry
from eval.models.geometry import View
from vlm_count.errors import UserError

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "indexed_attention"}
RECURRENT_LAYERS = {"linear_attention", "conv"}
FEED_FORWARD_LAYERS = {"dummy"}  # transformers' type for a layer that is only an MLP or a mixture of experts

# Each prompt token has a *slot*. There is one slot per kind of text, and one per image token from FIRST_IMAGE on.
OTHER, QUESTION, REPLY, FIRST_IMAGE = range(4)
# Tokens after the last image token that the image attends to. They extend the image's span, and are weighted as OTHER.
IMAGE_SUFFIX = -1


@dataclass(frozen=True)
class Family:
    """The properties of a model family. An unlisted model gets the defaults, subject to start-up validation."""

    views: geometry.Geometry | None = None  # maps image tokens to pixel regions
    max_cache_mode: CacheMode = "prefix"
    image_keys: bool = True  # whether the decoder's self-attention has keys for image tokens
    windowed_vision: bool = False  # whether the vision tower attends within windows
    tile_tower: str | None = None  # the module that encodes each tile independently
    scalable_tiles: bool = False  # whether the vision tower takes tiles of any size, as Idefics3's does
    reply_token_type: int = 0  # the `token_type_ids` value of reply tokens
    raw_prompt_template: str | None = None  # for checkpoints that have no chat template
    bidirectional_end_token: bool = False  # whether image tokens attend forward up to `config.image_end_token_id`
    final_norm: str = "norm"  # the decoder's module between its last layer and the output layer


_QWEN = Family(geometry.map_merged_patches)
_IDEFICS = Family(geometry.map_idefics_tiles, tile_tower="vision_model", scalable_tiles=True)
FAMILIES = {
    "qwen2_vl": _QWEN,
    "qwen2_5_vl": Family(geometry.map_merged_patches, windowed_vision=True),
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    # The indexer pools keys over adjacent cache columns, which a packed row gives to different requests.
    "qwen4": Family(geometry.map_merged_patches, max_cache_mode="image", final_norm="hyper_connection_mixer"),
    "glm4v": Family(geometry.map_merged_patches),
    "molmo2": Family(geometry.map_molmo_crops, bidirectional_end_token=True),
    "kimi_k25": Family(geometry.map_padded_patches),
    "internvl": Family(geometry.map_internvl_tiles, tile_tower="vision_tower"),
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "llava": Family(geometry.map_square_grid),
    "llava_next": Family(geometry.map_any_resolution, tile_tower="vision_tower"),
    "llava_onevision": Family(geometry.map_any_resolution, tile_tower="vision_tower"),
    "gemma3": Family(geometry.map_pan_and_scan),
    "gemma4": Family(geometry.map_pooled_patches),
    "mistral3": Family(geometry.map_pixtral_rows),
    # The image attends to the question, so no prefix is the same for two questions.
    "paligemma": Family(
        geometry.map_square_grid,
        max_cache_mode="image",
        reply_token_type=1,
        raw_prompt_template="{image}answer en {question}",
    ),
    "mllama": Family(max_cache_mode="nothing", image_keys=False),
}


def get_family(config: Any) -> Family:
    """Return the entry of `FAMILIES` for `config`, or the defaults if its model type is unlisted."""
    return FAMILIES.get(config.model_type, Family())


def get_image_end_token_id(config: Any) -> int | None:
    """Return the id that closes the image's bidirectional block in `config`, if that extends past the image."""
    return config.image_end_token_id if get_family(config).bidirectional_end_token else None


def compute_token_views(image_info: geometry.ProcessedImageInfo) -> list[View]:
    """Return the pixel regions of the image tokens of `image_info`.

    Raises:
        UserError: The family has no geometry, or its geometry gives another number of tokens than the processor.
    """
    map_tokens = get_family(image_info.config).views
    views = map_tokens(image_info) if map_tokens else []
    if sum(grid.size for view in views for grid in view) != image_info.token_count:
        raise UserError(
            f"Which pixels the image tokens of this {image_info.config.model_type} model cover is not known, "
            "so masks and maps cannot be used with it."
        )
    return views


@dataclass(frozen=True)
class DecoderSpec:
    """The layer structure of a model's text decoder."""

    layer_types: list[str]  # one per layer
    windows: list[int | None]  # the sliding window of each layer
    heads: int
    image_token_id: int | None
    kv_producer_layers: list[int]  # whose keys and values later layers reuse
    kv_consumer_layers: list[int]  # that reuse an earlier layer's keys and values, and cache none

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """Read the structure from the model's `config`, whose layers must have equal head counts."""
        text_config = config.get_text_config(decoder=True)
        # Given `kv_sharing_modes`, transformers reports each consumer as "dummy", with no window, though it attends.
        unshared = SimpleNamespace(
            per_layer_config=text_config.per_layer_config, layer_types=getattr(text_config, "layer_types", None)
        )
        layer_types, options = get_layer_types_and_kwargs(unshared)
        windows = [layer.get("sliding_window") for layer in options]
        head_counts = sorted({layer.num_attention_heads for layer in text_config.per_layer_config})
        if len(head_counts) > 1:
            raise UserError(
                f"The attention of {config.model_type}'s decoder cannot be changed or recorded: "
                f"num_attention_heads differs by layer ({head_counts})."
            )
        sharing_modes = getattr(text_config, "kv_sharing_modes", None) or []
        return cls(
            list(layer_types),
            windows,
            head_counts[0],
            getattr(config, "image_token_id", None),
            kv_producer_layers=[index for index, mode in enumerate(sharing_modes) if mode == "store"],
            kv_consumer_layers=[index for index, mode in enumerate(sharing_modes) if mode == "reuse"],
        )

    @property
    def attention_layers(self) -> list[int]:
        """The indices of the layers that have softmax attention."""
        return [index for index, layer_type in enumerate(self.layer_types) if layer_type in ATTENTION_LAYERS]

    @property
    def is_recurrent(self) -> bool:
        """Whether any layer keeps a recurrent state instead of keys and values."""
        return not RECURRENT_LAYERS.isdisjoint(self.layer_types)

    @property
    def unsupported_layer_types(self) -> list[str]:
        """The layer types that may contain attention which the hooks would skip or compute incorrectly."""
        return sorted(set(self.layer_types) - ATTENTION_LAYERS - RECURRENT_LAYERS - FEED_FORWARD_LAYERS)

    @property
    def last_caching_layer(self) -> int:
        """The last layer that a pass must reach to fill the cache."""
        return max(index for index in range(len(self.layer_types)) if index not in self.kv_consumer_layers)


def get_last_image_input_layer(config: Any) -> int:
    """Return the first layer whose input contains all image features that the decoder of `config` receives.

    Qwen3-VL adds deepstack features after its first layers, and Gemma 4's per-layer inputs add features in every layer.
    If features still enter in the last layer, that layer is returned.
    """
    text_config = config.get_text_config(decoder=True)
    if getattr(text_config, "hidden_size_per_layer_input", 0):
        return int(text_config.num_hidden_layers) - 1
    return len(getattr(config.vision_config, "deepstack_visual_indexes", ()))


def assign_prompt_slots(
    ids: np.ndarray, image_token_id: int | None, question_span: slice = slice(0), image_end_token_id: int | None = None
) -> np.ndarray:
    """Return the slot of each token of a prompt.

    Args:
        ids: The prompt's token ids.
        image_token_id: The id of the image tokens.
        question_span: The positions of the question's tokens.
        image_end_token_id: The result of `get_image_end_token_id`.
    """
    slots = np.full(len(ids), OTHER)
    slots[question_span] = QUESTION
    is_image = ids == image_token_id
    slots[is_image] = FIRST_IMAGE + np.arange(is_image.sum())
    suffix_start = find_image_end(slots)
    if suffix_start and (end_offsets := np.flatnonzero(ids[suffix_start:] == image_end_token_id)).size:
        slots[suffix_start : suffix_start + end_offsets[0] + 1] = IMAGE_SUFFIX
    return slots


def find_image_end(slots: np.ndarray) -> int:
    """Return the position after the last image token and its suffix in `slots`, or 0 if there is no image."""
    return int(np.flatnonzero((slots >= FIRST_IMAGE) | (slots == IMAGE_SUFFIX)).max(initial=-1)) + 1
