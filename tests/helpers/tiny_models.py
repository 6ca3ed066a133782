"""A small random-weight model of each family's real class, with its real processor class."""

import copy
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers as hf

from benchmarks.random_qwen import QWEN_IMAGE, QWEN_TOKENS, build_chat_template, get_qwen_token_ids, train_tokenizer

WIDTH = 64
LAYERS = 4
HEADS = 4
SIGLIP = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
PINPOINTS = [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]


def build_text_config(tokenizer, model_type=None, **overrides):
    return ({"model_type": model_type} if model_type else {}) | {
        "vocab_size": len(tokenizer),
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": 2,
        "pad_token_id": tokenizer.pad_token_id,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        **overrides,
    }


def build_mrope_config(**overrides):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3], **overrides}}


def build_qwen(config, processor, video, patch, vision, **text_options):
    tokenizer = train_tokenizer(QWEN_TOKENS)
    images = hf.Qwen2VLImageProcessor(patch_size=patch, size={"shortest_edge": 56 * 56, "longest_edge": 200 * 200})
    return (
        config(
            text_config=build_text_config(tokenizer, **text_options),
            vision_config=vision,
            **get_qwen_token_ids(tokenizer),
        ),
        processor(images, tokenizer, video(), chat_template=build_chat_template(QWEN_IMAGE)),
    )


QWEN_VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": WIDTH}
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}


def build_qwen2_vl():
    vision = {"depth": 2, "embed_dim": 32, "hidden_size": WIDTH, "num_heads": 2}
    return build_qwen(
        hf.Qwen2VLConfig, hf.Qwen2VLProcessor, hf.Qwen2VLVideoProcessor, 14, vision, **build_mrope_config()
    )


def build_qwen2_5_vl():
    vision = QWEN_VISION | {"fullatt_block_indexes": [1]}
    return build_qwen(
        hf.Qwen2_5_VLConfig, hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor, 14, vision, **build_mrope_config()
    )


def build_qwen3(config, vision, **options):
    vision = QWEN_VISION | {"num_position_embeddings": 16} | vision
    return build_qwen(config, hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor, 16, vision, head_dim=16, **options)


def build_qwen3_vl():
    return build_qwen3(hf.Qwen3VLConfig, {"deepstack_visual_indexes": [0, 1]}, **build_mrope_config())


def build_qwen3_vl_moe():
    return build_qwen3(
        hf.Qwen3VLMoeConfig, {"deepstack_visual_indexes": [0, 1]}, num_experts=4, **EXPERTS, **build_mrope_config()
    )


def build_hybrid_qwen(config, **options):
    linear = {f"linear_{name}": 16 for name in ("key_head_dim", "value_head_dim")}
    linear |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    layer_types = ["linear_attention", "full_attention"] * 2
    return build_qwen3(
        config, {}, layer_types=layer_types, **linear, **build_mrope_config(partial_rotary_factor=1.0), **options
    )


def build_qwen3_5():
    return build_hybrid_qwen(hf.Qwen3_5Config)


def build_qwen4():
    """`indexer_budget` is below the prompt length, so the indexer hides keys."""
    indexer = {"indexer_n_heads": 16, "indexer_head_dim": 16, "indexer_budget": 32}
    return build_hybrid_qwen(hf.Qwen4Config, hc_count=2, hc_lowrank=8, **indexer)


def build_glm4v():
    markers = [f"<|{edge}_of_{medium}|>" for medium in ("image", "video") for edge in ("begin", "end")]
    tokenizer = train_tokenizer(markers, image_token="<|image|>", video_token="<|video|>")
    names = [f"{medium}_{edge}_token_id" for medium in ("image", "video") for edge in ("start", "end")]
    config = hf.Glm4vConfig(
        text_config=build_text_config(tokenizer, **build_mrope_config(partial_rotary_factor=1.0)),
        vision_config=QWEN_VISION | {"image_size": 56},
        image_token_id=tokenizer.image_token_id,
        video_token_id=tokenizer.video_token_id,
        **dict(zip(names, tokenizer.convert_tokens_to_ids(markers), strict=True)),
    )
    images = hf.Glm4vImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 2 * 200 * 200})
    template = build_chat_template("<|begin_of_image|><|image|><|end_of_image|>")
    return config, hf.Glm4vProcessor(images, tokenizer, hf.Glm4vVideoProcessor(), template)


def build_molmo2():
    """A crop has an odd number of patches per side, as in the real model, so pooling pads the grid."""
    markers = ["im_patch", "im_col", "im_start", "low_res_im_start", "frame_start", "im_end", "frame_end", "im_low"]
    tokenizer = train_tokenizer([f"<{name}>" for name in markers], image_token="<|image|>", video_token="<|video|>")
    attention = {"num_key_value_heads": 2, "head_dim": 16}
    adapter = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "text_hidden_size": WIDTH}
    config = hf.Molmo2Config(
        text_config=build_text_config(tokenizer, head_dim=16, additional_vocab_size=0),
        vision_config=SIGLIP | attention | {"image_size": [56, 56], "patch_size": 8},
        adapter_config=adapter | attention | {"vision_feature_layer": [1, 0]},
        image_patch_id=tokenizer.convert_tokens_to_ids("<im_patch>"),
        image_end_token_id=tokenizer.convert_tokens_to_ids("<im_end>"),
    )
    size = {"height": 56, "width": 56}
    images = hf.Molmo2ImageProcessor(size=size, patch_size=8, max_crops=2, overlap_margins=[1, 1])
    return config, hf.Molmo2Processor(images, hf.Molmo2VideoProcessor(), tokenizer, build_chat_template("<|image|>"))


def build_kimi_k25():
    tokenizer = train_tokenizer(QWEN_TOKENS[:2], image_token="<|image_pad|>", video_token="<|video_pad|>")
    latent = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
    experts = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    config = hf.Kimi_K25Config(
        text_config=build_text_config(tokenizer, "deepseek_v3", num_key_value_heads=HEADS, **latent, **experts),
        vision_config=SIGLIP | {"pos_emb_height": 4, "pos_emb_width": 4},
        projection_hidden_size=32,
        **get_qwen_token_ids(tokenizer),
    )
    images, videos = hf.Kimi_K25ImageProcessor(max_patches=200), hf.Kimi_K25VideoProcessor()
    return config, hf.Kimi_K25Processor(images, tokenizer, videos, chat_template=build_chat_template(QWEN_IMAGE))


def build_internvl():
    named_tokens = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    tokenizer = train_tokenizer([], video_token="<video>", **named_tokens)
    config = hf.InternVLConfig(
        text_config=build_text_config(tokenizer, "qwen2"),
        vision_config=SIGLIP | {"image_size": 48, "patch_size": 8},
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=9,
    )
    images = hf.GotOcr2ImageProcessor(size={"height": 48, "width": 48}, max_patches=6)
    template = build_chat_template("<IMG_CONTEXT>\n")
    return config, hf.InternVLProcessor(images, tokenizer, hf.InternVLVideoProcessor(), 9, chat_template=template)


def build_idefics(config, image_processor, create_processor):
    markers = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = train_tokenizer(
        ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *markers]
    )
    images = image_processor(size={"longest_edge": 144}, max_image_size={"longest_edge": 48})
    return (
        config(
            text_config=build_text_config(tokenizer, "llama"),
            vision_config=SIGLIP | {"image_size": 48, "patch_size": 8},
            image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
            pad_token_id=tokenizer.pad_token_id,
        ),
        create_processor(images, tokenizer, image_seq_len=9, chat_template=build_chat_template("<image>")),
    )


def build_idefics3():
    return build_idefics(hf.Idefics3Config, hf.Idefics3ImageProcessor, hf.Idefics3Processor)


def build_smolvlm():
    def create_processor(*parts, **options):
        return hf.SmolVLMProcessor(*parts, hf.SmolVLMVideoProcessor(), **options)

    return build_idefics(hf.SmolVLMConfig, hf.SmolVLMImageProcessor, create_processor)


def build_clip_llava(config, processor, image_processor, decoder, **tiling):
    tokenizer = train_tokenizer([], image_token="<image>")
    images = image_processor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}, **tiling)
    vision = SIGLIP | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8}
    return (
        config(
            text_config=build_text_config(tokenizer, **decoder),
            vision_config=vision,
            image_token_index=tokenizer.image_token_id,
            **tiling,
        ),
        processor(images, tokenizer, 8, "default", build_chat_template("<image>\n"), num_additional_image_tokens=1),
    )


def build_llava():
    return build_clip_llava(hf.LlavaConfig, hf.LlavaProcessor, hf.LlavaImageProcessor, {"model_type": "llama"})


def build_llava_next():
    decoder = {"model_type": "mistral", "sliding_window": 70}
    parts = hf.LlavaNextConfig, hf.LlavaNextProcessor, hf.LlavaNextImageProcessor
    return build_clip_llava(*parts, decoder, image_grid_pinpoints=PINPOINTS)


def build_llava_onevision():
    tokenizer = train_tokenizer([], image_token="<image>", video_token="<video>")
    config = hf.LlavaOnevisionConfig(
        text_config=build_text_config(tokenizer, "qwen2"),
        vision_config=SIGLIP | {"model_type": "siglip_vision_model", "image_size": 32, "patch_size": 8},
        image_token_index=tokenizer.image_token_id,
        video_token_index=tokenizer.video_token_id,
        image_grid_pinpoints=PINPOINTS,
    )
    images = hf.LlavaOnevisionImageProcessor(size={"height": 32, "width": 32}, image_grid_pinpoints=PINPOINTS)
    videos = hf.LlavaOnevisionVideoProcessor()
    return config, hf.LlavaOnevisionProcessor(images, tokenizer, videos, 16, "full", build_chat_template("<image>\n"))


def build_gemma3():
    tokenizer = train_tokenizer([], boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    layer_types = ["sliding_attention", "full_attention"] * 2
    config = hf.Gemma3Config(
        text_config=build_text_config(
            tokenizer, head_dim=16, query_pre_attn_scalar=12, sliding_window=20, layer_types=layer_types
        ),
        vision_config=SIGLIP | {"image_size": 64, "patch_size": 8},
        mm_tokens_per_image=16,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    images = hf.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    return config, hf.Gemma3Processor(images, tokenizer, build_chat_template("<boi>"), image_seq_length=16)


def build_gemma4(**text_options):
    """Layers 2 and 3 reuse the keys of layers 0 and 1, and the full-attention layers have wider heads."""
    tokenizer = train_tokenizer(
        ["<|video|>"], **{f"{name}_token": f"<{name}>" for name in ("boi", "eoi", "image", "boa", "eoa", "audio")}
    )
    decoder = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 20, "use_bidirectional_attention": "vision"}
    decoder |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
    decoder |= {"vocab_size_per_layer_input": len(tokenizer), "hidden_size_per_layer_input": 8}
    patches = {"patch_size": 4, "pooling_kernel_size": 2}
    config = hf.Gemma4Config(
        text_config=build_text_config(tokenizer, **decoder | text_options),
        vision_config=SIGLIP | patches | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 160},
        image_token_id=tokenizer.image_token_id,
    )
    images = hf.Gemma4ImageProcessor(max_soft_tokens=70, **patches)
    parts = hf.Gemma4AudioFeatureExtractor(), images, tokenizer, hf.Gemma4VideoProcessor()
    return config, hf.Gemma4Processor(*parts, build_chat_template("<image>"))


def build_mistral3():
    tokenizer = train_tokenizer(["[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    config = hf.Mistral3Config(
        text_config=build_text_config(tokenizer, "mistral", head_dim=16, sliding_window=None),
        vision_config=SIGLIP | {"model_type": "pixtral", "image_size": 96, "patch_size": 8, "head_dim": 16},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
    )
    images = hf.PixtralImageProcessor(size={"longest_edge": 96}, patch_size=8)
    return config, hf.PixtralProcessor(images, tokenizer, 8, 2, build_chat_template("[IMG]"))


def build_paligemma(decoder="gemma", **text_options):
    tokenizer = train_tokenizer([], image_token="<image>")
    images = hf.SiglipImageProcessor(size={"height": 32, "width": 32})
    images.image_seq_length = 16
    processor = hf.PaliGemmaProcessor(images, tokenizer)
    config = hf.PaliGemmaConfig(
        text_config=build_text_config(tokenizer, decoder, head_dim=16, **text_options),
        vision_config=SIGLIP | {"model_type": "siglip_vision_model", "image_size": 32, "patch_size": 8},
        image_token_index=tokenizer.image_token_id,
        vocab_size=len(tokenizer),
        projection_dim=WIDTH,
        hidden_size=WIDTH,
    )
    return config, processor


def build_paligemma2():
    """`attn_logit_softcapping` is low enough to change the logits."""
    return build_paligemma("gemma2", attn_logit_softcapping=1.0, query_pre_attn_scalar=12)


def build_mllama():
    tokenizer = train_tokenizer(["<|python_tag|>"], image_token="<|image|>")
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "attention_heads": 2}
    vision |= {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 64}
    config = hf.MllamaConfig(
        text_config=build_text_config(tokenizer, cross_attention_layers=[1]),
        vision_config=vision | {"image_size": 32, "patch_size": 8},
        image_token_index=tokenizer.image_token_id,
    )
    images = hf.MllamaImageProcessor(size={"height": 32, "width": 32})
    return config, hf.MllamaProcessor(images, tokenizer, build_chat_template("<|image|>"))


def build_vipllava():
    """Build a model type that `FAMILIES` does not list."""
    config, processor = build_clip_llava(
        hf.VipLlavaConfig, hf.LlavaProcessor, hf.LlavaImageProcessor, {"model_type": "llama"}
    )
    config.vision_feature_layers = [-1, -2]
    return config, processor


BUILDERS = {
    builder.__name__.removeprefix("build_"): builder
    for builder in [
        *(build_qwen2_vl, build_qwen2_5_vl, build_qwen3_vl, build_qwen3_vl_moe, build_qwen3_5, build_kimi_k25),
        *(build_internvl, build_idefics3, build_smolvlm, build_llava, build_llava_next, build_llava_onevision),
        *(build_gemma3, build_gemma4, build_mistral3, build_glm4v, build_molmo2, build_qwen4),
        *(build_paligemma, build_paligemma2, build_mllama, build_vipllava),
    ]
}
# The highest cache mode of each family that cannot use "prefix".
MAX_CACHE_MODES = {"qwen4": "image", "paligemma": "image", "paligemma2": "image", "mllama": "nothing"}
WITH_IMAGE_KEYS = [family for family in BUILDERS if family not in ("paligemma2", "mllama", "vipllava")]
PAN_AND_SCAN = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": 64,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
TILING_VARIANTS = [  # families with processor arguments that change their geometry
    ("smolvlm", {"do_image_splitting": False}),
    ("internvl", {"crop_to_patches": False}),
    ("llava", {"do_pad": True}),
    ("gemma3", PAN_AND_SCAN),
]
_PROTOTYPES = {}  # by the arguments of `create_tiny_model`; never handed out


def create_tiny_model(family, seed=0, **builder_options):
    """Return a model of `family` and its processor. Both are private copies, which the caller may modify.

    torch's global generator is left in a state that depends only on the arguments.
    """
    key = family, seed, repr(builder_options)
    if key not in _PROTOTYPES:
        _PROTOTYPES[key] = _build_prototype(family, seed, builder_options), torch.get_rng_state()
    prototype, rng_state = _PROTOTYPES[key]
    torch.set_rng_state(rng_state)
    model, processor = copy.deepcopy(prototype)
    for parameter, source in zip(model.parameters(), prototype[0].parameters(), strict=True):
        vars(parameter).update(vars(source))  # deepcopy drops transformers' flag against reinitialization
    return model, processor


def _build_prototype(family, seed, builder_options):
    config, processor = BUILDERS[family](**builder_options)
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = False
    torch.manual_seed(seed)
    model = hf.AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():  # the default small or zero weights would hide wrong positions and masks
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=1.2 / parameter[0].numel() ** 0.5)
            elif "gate" in name or "newline" in name:
                parameter.normal_()
    model.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    return model, processor


def save_checkpoint(directory, family="qwen2_5_vl"):
    """Write to `directory` a checkpoint of `family` whose replies are mostly digits."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    for file_name, content in _serialize_checkpoint(family).items():
        Path(directory, file_name).write_bytes(content)


@cache
def _serialize_checkpoint(family):
    model, processor = create_tiny_model(family)
    digits = processor.tokenizer.convert_tokens_to_ids([*"0123456789"])
    model.lm_head.weight.data[digits] *= 20
    model.generation_config.eos_token_id = [processor.tokenizer.eos_token_id, *digits[:3]]
    with TemporaryDirectory() as directory:
        model.save_pretrained(directory)
        processor.save_pretrained(directory)
        return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


if __name__ == "__main__":
    save_checkpoint(sys.argv[1])
