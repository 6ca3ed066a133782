"""Conversion of checkpoints in their authors' original formats to transformers' native classes, with no remote code.

InternVL 2.5, 3 and 3.5 load as `internvl`. Kimi-VL loads as `kimi_k25`, which computes the same on a still image. Their
tokenizers are built from the vocabulary files alone.
"""

import base64
import copy
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torchvision.transforms.functional import pil_to_tensor, to_pil_image
from transformers import CONFIG_MAPPING, PreTrainedConfig

from eval.compat import (
    IMAGENET_DEFAULT_MEAN,
    IMAGENET_DEFAULT_STD,
    Chunk,
    ConversionOps,
    SentencePieceBackend,
    TikTokenConverter,
    WeightConverter,
    WeightRenaming,
    cached_file,
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)
from eval.models.checkpoints import Checkpoint
from vlm_count.errors import UserError

ConfigDict = dict[str, Any]  # the content of a JSON file, or a section of it
# By `name` or `section.name`. None also stands for an absent setting.
AllowedValues = Mapping[str, tuple[Any, ...]]

SERVER_HINT = "Serve it with vLLM or SGLang, and pass --base-url."
# These keys select an implementation (remote code, FlashAttention), and do not change what the model computes.
DROPPED_CONFIG_KEYS = {"model_type", "auto_map", "attn_implementation", "torch_dtype"} | {
    field.name for field in dataclasses.fields(PreTrainedConfig)
}
END_OF_TURN = "<|im_end|>"  # ends each reply, although some of these tokenizers declare another eos token

# Moonshot's pre-tokenization pattern, which its vocabulary file does not contain.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
MOONSHOT_SPLIT_PATTERN = r"\p{Han}+|" + _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"

INTERNVL_DECODERS = {
    "InternLM2ForCausalLM": "llama",  # InternVL3-9B stores its InternLM3 in this form too
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
}
IMAGE_TOKENS = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
# The prompt of the original `chat` method. The templates saved in these checkpoints are text-only.
INTERNVL_CHAT_TEMPLATE_PATH = Path(__file__).with_name("internvl.jinja")
INTERNVL_WEIGHT_RENAMES = {
    "^vision_model": "vision_tower",
    "embeddings.class_embedding": "embeddings.cls_token",
    "embeddings.position_embedding": "embeddings.position_embeddings",
    "embeddings.patch_embedding": "embeddings.patch_embeddings.projection",
    "encoder.layers": "encoder.layer",
    r"\.attn\.proj": ".attention.projection_layer",
    r"\.attn\.q_norm": ".attention.q_norm",
    r"\.attn\.k_norm": ".attention.k_norm",
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "ls1": "lambda_1",
    "ls2": "lambda_2",
    "^mlp1.0": "multi_modal_projector.layer_norm",
    "^mlp1.1": "multi_modal_projector.linear_1",
    "^mlp1.3": "multi_modal_projector.linear_2",
    # The remaining entries are for InternLM2 decoders.
    "^language_model.output": "lm_head",
    "tok_embeddings": "embed_tokens",
    "attention_norm": "input_layernorm",
    "attention.wo": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
}


@dataclasses.dataclass(frozen=True)
class OriginalFormat:
    """The converters for the config, weights and processor of one original checkpoint format."""

    requires: AllowedValues  # the settings under which the native classes compute the same as the original code
    config: Callable[[ConfigDict], Any]
    weights: list[Any]  # transformers' WeightTransforms, which run before those of the native class
    processor: Callable[[Checkpoint, ConfigDict], Any]

    @contextmanager
    def register_weight_conversions(self, model_type: str) -> Iterator[None]:
        """Prepend `weights` to transformers' conversion table for `model_type`, inside the block.

        The table is global and also determines how a user's models are saved, so it is restored on exit.
        """
        native = get_checkpoint_conversion_mapping(model_type)
        register_checkpoint_conversion_mapping(model_type, [*copy.deepcopy(self.weights), *native], overwrite=True)
        try:
            yield
        finally:
            register_checkpoint_conversion_mapping(model_type, native, overwrite=True)


def check_settings(checkpoint: Checkpoint, saved_config: ConfigDict, allowed: AllowedValues) -> None:
    """Raise `UserError` if `saved_config` of `checkpoint` has a value that `allowed` does not list."""
    for name, values in allowed.items():
        section, _, key = name.rpartition(".")
        value = (saved_config[section] if section else saved_config).get(key)
        if value not in values:
            raise UserError(
                f"{checkpoint.location} has {name} = {json.dumps(value)}, but it is known to load correctly only with "
                f"{' or '.join(map(json.dumps, values))}. {SERVER_HINT}"
            )


def build_native_config(model_type: str, saved_config: ConfigDict, **settings: Any) -> Any:
    """Return a config of `model_type` with the values of `saved_config`, overridden by `settings`."""
    retained_settings = {
        name: value
        for name, value in saved_config.items()
        if name not in DROPPED_CONFIG_KEYS and not name.startswith("_")
    }
    return CONFIG_MAPPING[model_type](**copy.deepcopy(retained_settings) | settings)


def get_stored_dtype(saved_config: ConfigDict) -> str | None:
    """Return the dtype in `saved_config`, under its current or its legacy key."""
    return saved_config.get("dtype") or saved_config.get("torch_dtype")


def download_checkpoint_file(checkpoint: Checkpoint, name: str) -> Path:
    """Return the local path of the file `name` of `checkpoint`, downloading it if necessary."""
    return Path(cached_file(checkpoint.location, name, revision=checkpoint.commit))


def read_checkpoint_json(checkpoint: Checkpoint, name: str) -> ConfigDict:
    """Return the parsed JSON file `name` of `checkpoint`."""
    return json.loads(download_checkpoint_file(checkpoint, name).read_bytes())


def load_tokenizer(checkpoint: Checkpoint, **named_tokens: str) -> Any:
    """Load the tokenizer of `checkpoint`, and set `named_tokens` and the eos token as its attributes."""
    saved_config = read_checkpoint_json(checkpoint, "tokenizer_config.json")
    check_settings(checkpoint, saved_config, {"tokenizer_class": tuple(TOKENIZER_LOADERS)})
    tokenizer = TOKENIZER_LOADERS[saved_config["tokenizer_class"]](checkpoint, saved_config)
    for name, token in (named_tokens | {"eos_token": END_OF_TURN}).items():
        if token not in tokenizer.added_tokens_encoder:
            raise UserError(f"The tokenizer of {checkpoint.location} lacks the token {token}.")
        setattr(tokenizer, name, token)
        setattr(tokenizer, f"{name}_id", tokenizer.convert_tokens_to_ids(token))
    return tokenizer


def _load_qwen_tokenizer(checkpoint: Checkpoint, saved_config: ConfigDict) -> Any:
    return hf.Qwen2Tokenizer.from_pretrained(checkpoint.location, revision=checkpoint.commit)


class _SentencePieceTokenizer(SentencePieceBackend):
    """Decodes byte tokens and leading or trailing spaces, which the base class does not."""

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        runs = groupby(tokens, self.added_tokens_encoder.__contains__)
        return "".join("".join(run) if is_added else self.sp_model.decode(list(run)) for is_added, run in runs)


def _load_internlm_tokenizer(checkpoint: Checkpoint, saved_config: ConfigDict) -> Any:
    """Load with SentencePiece itself. A conversion would lose added tokens that reuse the ids of unused pieces."""
    return _SentencePieceTokenizer.from_pretrained(
        checkpoint.location,
        revision=checkpoint.commit,
        legacy=True,  # apply the SentencePiece model's rule for a leading space
        special_tokens_pattern="bos" if saved_config.get("add_bos_token", True) else "none",
    )


class _RanksConverter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(path: str) -> dict[bytes, int]:
        lines = map(bytes.split, Path(path).read_bytes().splitlines())
        return {base64.b64decode(token): int(rank) for token, rank in filter(None, lines)}


def _load_moonshot_tokenizer(checkpoint: Checkpoint, saved_config: ConfigDict) -> Any:
    backend = _RanksConverter(
        str(download_checkpoint_file(checkpoint, "tiktoken.model")), MOONSHOT_SPLIT_PATTERN
    ).converted()
    added_tokens = {int(index): token["content"] for index, token in saved_config["added_tokens_decoder"].items()}
    ids = range(
        backend.get_vocab_size(), max(added_tokens) + 1
    )  # ids are assigned consecutively, so gaps must be filled
    backend.add_special_tokens([added_tokens.get(index, f"<|reserved_token_{index}|>") for index in ids])
    return hf.TokenizersBackend(
        tokenizer_object=backend, pad_token=saved_config["pad_token"], chat_template=saved_config.get("chat_template")
    )


TOKENIZER_LOADERS = {
    "Qwen2Tokenizer": _load_qwen_tokenizer,
    "Qwen2TokenizerFast": _load_qwen_tokenizer,
    "InternLM2Tokenizer": _load_internlm_tokenizer,
    "InternLM3Tokenizer": _load_internlm_tokenizer,
    "TikTokenTokenizer": _load_moonshot_tokenizer,
}


def _convert_internvl_config(saved_config: ConfigDict) -> Any:
    vision, text = saved_config["vision_config"], saved_config["llm_config"]
    return hf.InternVLConfig(
        vision_config=build_native_config(
            "internvl_vision", vision, attention_bias=vision["qkv_bias"], use_qk_norm=vision["qk_normalization"]
        ),
        text_config=build_native_config(INTERNVL_DECODERS[text["architectures"][0]], text, use_cache=True),
        image_seq_length=_count_tokens_per_tile(saved_config),
        tie_word_embeddings=text.get("tie_word_embeddings", False),
        dtype=get_stored_dtype(saved_config),
    )


def _build_internvl_processor(checkpoint: Checkpoint, saved_config: ConfigDict) -> Any:
    tokenizer = load_tokenizer(checkpoint, **IMAGE_TOKENS)
    tokenizer.video_token = "<|no video|>"  # required by the processor; must not occur in any question
    image_processor = (
        hf.GotOcr2ImageProcessorPil(  # torchvision's resizing gives other pixel values than the original's Pillow
            size={"height": _get_tile_size(saved_config), "width": _get_tile_size(saved_config)},
            min_patches=saved_config["min_dynamic_patch"],
            max_patches=saved_config["max_dynamic_patch"],
            image_mean=IMAGENET_DEFAULT_MEAN,
            image_std=IMAGENET_DEFAULT_STD,
        )
    )
    template = INTERNVL_CHAT_TEMPLATE_PATH.read_text(encoding="utf-8")
    return hf.InternVLProcessor(
        image_processor, tokenizer, hf.InternVLVideoProcessor(), _count_tokens_per_tile(saved_config), template
    )


def _get_tile_size(saved_config: ConfigDict) -> int:
    return saved_config.get("force_image_size") or saved_config["vision_config"]["image_size"]


def _count_tokens_per_tile(saved_config: ConfigDict) -> int:
    return (
        int(
            _get_tile_size(saved_config)
            // saved_config["vision_config"]["patch_size"]
            * saved_config["downsample_ratio"]
        )
        ** 2
    )


class _SplitGroupedHeads(ConversionOps):
    """InternLM2 stores one matrix in which each group's query heads are followed by its key head and its value head."""

    def convert(self, input_dict: dict[str, Any], target_patterns: list[str], config: Any, **_: Any) -> dict[str, Any]:
        [[fused]], text = input_dict.values(), config.text_config
        groups = fused.unflatten(0, (text.num_key_value_heads, -1, text.head_dim))  # [groups, heads, head width, width]
        parts = groups[:, :-2], groups[:, -2], groups[:, -1]
        return {name: part.flatten(0, -2).contiguous() for name, part in zip(target_patterns, parts, strict=True)}


INTERNVL = OriginalFormat(
    requires={
        "template": ("internvl2_5",),
        "ps_version": ("v2",),  # v1 transposes the image
        "select_layer": (-1,),
        "downsample_ratio": (0.5,),
        "dynamic_image_size": (True,),
        "use_thumbnail": (True,),
        "pad2square": (False, None),
        "llm_config.architectures": tuple([name] for name in INTERNVL_DECODERS),
        "llm_config.quantization_config": (None,),
        "quantization_config": (None,),
    },
    config=_convert_internvl_config,
    weights=[
        *(WeightRenaming(original, native) for original, native in INTERNVL_WEIGHT_RENAMES.items()),
        WeightConverter("attn.qkv", [f"attention.{part}_proj" for part in "qkv"], [Chunk(dim=0)]),
        WeightConverter("attention.wqkv", [f"self_attn.{part}_proj" for part in "qkv"], [_SplitGroupedHeads()]),
    ],
    processor=_build_internvl_processor,
)


def _convert_kimi_config(saved_config: ConfigDict) -> Any:
    vision, text = saved_config["vision_config"], saved_config["text_config"]
    return hf.Kimi_K25Config(
        vision_config=build_native_config(
            "kimi_k25_vision",
            vision,
            pos_emb_height=vision["init_pos_emb_height"],
            pos_emb_width=vision["init_pos_emb_width"],
        ),
        text_config=build_native_config("deepseek_v3", text, use_cache=True),
        projection_hidden_size=vision["hidden_size"],
        tie_word_embeddings=text.get("tie_word_embeddings", False),
        dtype=get_stored_dtype(saved_config) or get_stored_dtype(text),
    )


def _build_kimi_processor(checkpoint: Checkpoint, saved_config: ConfigDict) -> Any:
    class PillowImageProcessor(hf.Kimi_K25ImageProcessor):  # defined here, since its base is slow to import
        """Resizes with Pillow, as the original code does. torchvision gives other pixel values."""

        def resize(self, images: torch.Tensor, size: Any, resample: Any, **_: Any) -> torch.Tensor:
            resized = (to_pil_image(image).resize((size.width, size.height), resample) for image in images)
            return torch.stack([pil_to_tensor(image) for image in resized])

    settings = read_checkpoint_json(checkpoint, "preprocessor_config.json")
    check_settings(checkpoint, settings, {"pad_input": (True,), "merge_kernel_size": ([2, 2], None)})
    image_processor = PillowImageProcessor(
        max_patches=settings["in_token_limit"],
        patch_size=settings["patch_size"],
        image_mean=settings["image_mean"],
        image_std=settings["image_std"],
    )
    tokenizer = load_tokenizer(checkpoint, image_token="<|media_pad|>")
    saved, _ = hf.Kimi_K25Processor.get_processor_dict(checkpoint.location, revision=checkpoint.commit)
    template = saved.get("chat_template") or tokenizer.chat_template
    return hf.Kimi_K25Processor(image_processor, tokenizer, hf.Kimi_K25VideoProcessor(), template)


KIMI_VL = OriginalFormat(
    requires={
        "vision_config.merge_kernel_size": ([2, 2], None),
        "text_config.scoring_func": ("sigmoid", None),
        "text_config.topk_method": ("noaux_tc", None),
        "text_config.moe_layer_freq": (1, None),
        "text_config.rope_scaling": (None,),
        "text_config.quantization_config": (None,),
        "quantization_config": (None,),
    },
    config=_convert_kimi_config,
    # All other weights have the same names as in Kimi K2.5, which transformers converts.
    weights=[
        WeightRenaming("^multi_modal_projector.pre_norm", "mm_projector.pre_norm"),
        WeightRenaming("^multi_modal_projector.linear_1", "mm_projector.proj.0"),
        WeightRenaming("^multi_modal_projector.linear_2", "mm_projector.proj.2"),
    ],
    processor=_build_kimi_processor,
)


# By the `model_type` in config.json.
ORIGINAL_FORMATS = {"internvl_chat": INTERNVL, "kimi_vl": KIMI_VL}
