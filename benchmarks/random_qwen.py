"""Build Qwen2.5-VL-7B's architecture with random weights, without a download."""

from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from dataset_builder.conditions import CONDITIONS
from dataset_builder.questions import build_prompt_levels

QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"


def build_chat_template(image_placeholder: str) -> str:
    """Return a chat template in Qwen's format that emits `image_placeholder` for an image."""
    return (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}"
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        "{% if part.type == 'image' %}"
        + image_placeholder
        + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
        "<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
    )


def train_tokenizer(special_tokens: list[str], **named_tokens: str) -> Any:
    """Train a byte-level tokenizer that splits the grid's prompts into about as many tokens as Qwen's does.

    `special_tokens` are added to the vocabulary. `named_tokens` are too, and become attributes of the tokenizer.
    """
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    backend.decoder = decoders.ByteLevel()
    texts = [question for condition in CONDITIONS for question in build_prompt_levels(condition).values()]
    tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *special_tokens, *named_tokens.values()]
    trainer = trainers.BpeTrainer(
        special_tokens=tokens, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator([*texts, "system\nYou are a helpful assistant.\nuser\nassistant"], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<|endoftext|>",
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        extra_special_tokens=named_tokens,
    )


def get_qwen_token_ids(tokenizer: Any) -> dict[str, int]:
    """Return the ids of `QWEN_TOKENS` in `tokenizer`, by the name of their config field."""
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    return dict(zip(names, tokenizer.convert_tokens_to_ids(QWEN_TOKENS), strict=True))


def create_random_qwen(
    width_divisor: int, dtype: torch.dtype, device: str, layer_count: int | None = None
) -> tuple[Any, Any]:
    """Return the model, in `dtype` on `device`, and its processor.

    Every width is divided by `width_divisor`, and head sizes are unchanged. `layer_count` overrides both depths.
    """
    tokenizer = train_tokenizer(QWEN_TOKENS)
    processor = transformers.Qwen2_5_VLProcessor(
        transformers.Qwen2VLImageProcessor(),
        tokenizer,
        transformers.Qwen2VLVideoProcessor(),
        chat_template=build_chat_template(QWEN_IMAGE),
    )
    config = transformers.Qwen2_5_VLConfig(
        text_config={
            "vocab_size": 152064 // width_divisor,
            "hidden_size": 3584 // width_divisor,
            "intermediate_size": 18944 // width_divisor,
            "num_hidden_layers": layer_count or 28,
            "num_attention_heads": 28 // width_divisor,
            "num_key_value_heads": 4 // width_divisor,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
            "bos_token_id": tokenizer.bos_token_id,
            "eos_token_id": tokenizer.eos_token_id,
            "pad_token_id": tokenizer.pad_token_id,
        },
        vision_config={
            "depth": layer_count or 32,
            "hidden_size": 1280 // width_divisor,
            "intermediate_size": 3420 // width_divisor,
            "num_heads": 16 // width_divisor,
            "out_hidden_size": 3584 // width_divisor,
        },
        **get_qwen_token_ids(tokenizer),
    )
    # Random weights generate ids from the whole vocabulary, and each must decode to a distinct text.
    tokenizer.add_tokens([f"<{index}>" for index in range(len(tokenizer), config.text_config.vocab_size)])
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype).eval(), processor
