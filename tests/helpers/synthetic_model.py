"""A LLaVA with hand-set weights, so that the layer and head that compute its count are known."""

import torch
import transformers as hf
from scipy import ndimage

from benchmarks.random_qwen import build_chat_template, train_tokenizer
from tests.helpers.tiny_models import HEADS, SIGLIP, WIDTH, build_text_config

COUNTS = range(1, 21)
LAYER, HEAD = 2, 1
IMAGE_SIZE, PATCH_SIZE, PATCHES_PER_SIDE = 512, 128, 4
# The dimensions of the residual stream. The first is so large that a norm only scales the others.
CONSTANT, IN_PATCH, TOTAL, IS_NUMBER, IS_IMAGE, NOISE = 0, 1, 2, 3, 4, slice(8, None)
CONSTANT_VALUE = 200.0
INVERSE_NORM_SCALE = CONSTANT_VALUE / WIDTH**0.5
HEAD_WIDTH = WIDTH // HEADS
SLOWEST_ROTATION = HEAD_WIDTH // 2 - 1

REPEATED_COUNT, COUNT_IN_SENTENCE = "There are N circles. {N}", "The image contains {N} distinct objects."
SENTENCE_COUNTS = range(1, 60)
# In a sentence model, these dimensions hold the codes of the current token and of the three tokens before it.
# Digit d has the code d + 1, the reply's fixed segments have the next three codes, and all other tokens have 0.
TOKEN_CODES = [IS_NUMBER, 5, 6, 7]
OPENING, MIDDLE, CLOSING = 11, 12, 13
MIN_LOGIT = -1e4


def count_objects_by_patch(object_mask):
    """Count the connected components of `object_mask` whose top left corner is in each patch."""
    corners = torch.tensor(
        [[rows.start, columns.start] for rows, columns in ndimage.find_objects(ndimage.label(object_mask)[0])]
    )
    patches = corners.reshape(-1, 2).long() // PATCH_SIZE
    return torch.bincount(patches[:, 0] * PATCHES_PER_SIDE + patches[:, 1], minlength=PATCHES_PER_SIDE**2).float()


def measure_area_by_patch(object_mask):
    """Return the area of `object_mask` in each patch, in units of about one object."""
    return (
        object_mask.float()
        .reshape(PATCHES_PER_SIDE, PATCH_SIZE, PATCHES_PER_SIDE, PATCH_SIZE)
        .sum(dim=(1, 3))
        .flatten()
        / 800
    )


def generate_patch_noise(object_mask):
    """Return noise that differs between images and is independent of their counts."""
    return torch.rand(PATCHES_PER_SIDE**2, generator=torch.Generator().manual_seed(int(object_mask.nonzero().sum())))


def create_synthetic_model(encode_patches=count_objects_by_patch, has_readout=True):
    """Return a model in which one head sums `encode_patches`. Its output layer reads the sum if `has_readout`."""
    tokenizer = train_tokenizer([], image_token="<image>")
    tokenizer.add_tokens([str(count) for count in COUNTS if count > 9])
    model, processor = _build_counting_model(tokenizer, encode_patches)
    _set_count_readout(model, tokenizer, has_readout)
    return model, processor


def build_sentence_model(reply=REPEATED_COUNT, encode_patches=count_objects_by_patch):
    """Return a model that generates `reply` with its count for each N, one token per digit.

    The first N has P(count) proportional to exp(-(count - total)² / 2), where total is the sum of `encode_patches`.
    A second N is copied from the first, whatever the image shows. The text between them is one token per segment.
    """
    tokenizer, segments = train_tokenizer([], image_token="<image>"), reply.split("N")
    tokenizer.add_tokens(segments)
    model, processor = _build_counting_model(tokenizer, encode_patches)
    coded_tokens = tokenizer.convert_tokens_to_ids([*"0123456789", *segments])
    embeddings = model.get_input_embeddings().weight
    embeddings[:, : NOISE.start], embeddings[:, CONSTANT] = 0, CONSTANT_VALUE
    embeddings[coded_tokens, TOKEN_CODES[0]] = torch.arange(1.0, len(coded_tokens) + 1)
    _set_previous_token_heads(model.get_decoder())
    token_of_code = torch.tensor([tokenizer.eos_token_id, *coded_tokens])
    model.get_output_embeddings().register_forward_hook(
        lambda _, inputs, logits: _compute_sentence_logits(inputs[0], logits, token_of_code.to(logits.device))
    )
    return model, processor


def _build_counting_model(tokenizer, encode_patches):
    images = hf.LlavaImageProcessor(
        size={"shortest_edge": IMAGE_SIZE}, crop_size={"height": IMAGE_SIZE, "width": IMAGE_SIZE}
    )
    processor = hf.LlavaProcessor(
        images, tokenizer, PATCH_SIZE, "default", build_chat_template("<image>\n"), num_additional_image_tokens=1
    )
    config = hf.LlavaConfig(
        text_config=build_text_config(tokenizer, "llama", num_key_value_heads=HEADS),
        vision_config=SIGLIP | {"model_type": "clip_vision_model", "image_size": IMAGE_SIZE, "patch_size": PATCH_SIZE},
        image_token_index=tokenizer.image_token_id,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    model = hf.LlavaForConditionalGeneration(config).eval().requires_grad_(False)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    _override_vision_features(model, encode_patches)
    _set_counting_head(model.get_decoder())
    return model, processor


def _override_vision_features(model, encode_patches):
    pixel_batches = []

    def replace_features(_, __, output):
        features = torch.zeros_like(output)
        features[..., CONSTANT], features[..., IS_IMAGE] = CONSTANT_VALUE, 1
        features[..., IN_PATCH] = torch.stack(
            [encode_patches(pixels.max(dim=0).values < -1) for pixels in pixel_batches.pop()]
        )
        return features

    model.model.vision_tower.register_forward_pre_hook(lambda _, inputs: pixel_batches.append(inputs[0].cpu()))
    model.model.multi_modal_projector.register_forward_hook(replace_features)


def _set_counting_head(decoder):
    for layer in decoder.layers:  # all other weights read and write only the noise dimensions
        for input_projection in (
            layer.self_attn.q_proj,
            layer.self_attn.k_proj,
            layer.self_attn.v_proj,
            layer.mlp.up_proj,
        ):
            input_projection.weight[:, : NOISE.start] = 0
        for output_projection in (layer.self_attn.o_proj, layer.mlp.down_proj):
            output_projection.weight[: NOISE.start] = 0
        layer.mlp.gate_proj.weight[:, : NOISE.start] = 0
    attention, first = decoder.layers[LAYER].self_attn, HEAD * HEAD_WIDTH
    attention.q_proj.weight[first + SLOWEST_ROTATION, CONSTANT] = 1
    attention.k_proj.weight[first + SLOWEST_ROTATION, IS_IMAGE] = 10 * INVERSE_NORM_SCALE
    attention.v_proj.weight[first] = 0
    attention.v_proj.weight[first, IN_PATCH] = INVERSE_NORM_SCALE
    attention.o_proj.weight[:, first] = 0
    attention.o_proj.weight[TOTAL, first] = PATCHES_PER_SIDE**2


def _set_count_readout(model, tokenizer, has_readout):
    embeddings, output = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    embeddings[:, : NOISE.start] = output[:, : NOISE.start] = 0
    embeddings[:, CONSTANT], output[:, CONSTANT] = CONSTANT_VALUE, -100
    output[tokenizer.eos_token_id, IS_NUMBER] = 1e4 * INVERSE_NORM_SCALE
    for count in COUNTS:  # its logit is count * total - count² / 2, which peaks at the total
        token = tokenizer.convert_tokens_to_ids(str(count))
        embeddings[token, IS_NUMBER] = 1
        output[token, CONSTANT] = -(count**2) / 2 * INVERSE_NORM_SCALE / CONSTANT_VALUE
        output[token, TOTAL] = count * INVERSE_NORM_SCALE if has_readout else 0


def _set_previous_token_heads(decoder):
    """Head h of layer 0 uses the rotary embedding to attend h + 1 tokens back, and copies that token's code."""
    attention, frequencies = decoder.layers[0].self_attn, decoder.rotary_emb.inv_freq
    for head, dimension in enumerate(TOKEN_CODES[1:]):
        rows, angles = slice(head * HEAD_WIDTH, (head + 1) * HEAD_WIDTH), -(head + 1) * frequencies
        attention.q_proj.weight[rows] = attention.k_proj.weight[rows] = attention.v_proj.weight[rows] = 0
        attention.q_proj.weight[rows, CONSTANT] = 2 * torch.cat([angles.cos(), angles.sin()])
        attention.k_proj.weight[rows.start : rows.start + len(angles), CONSTANT] = 2
        attention.v_proj.weight[rows.start, TOKEN_CODES[0]] = INVERSE_NORM_SCALE
        attention.o_proj.weight[:, rows] = 0
        attention.o_proj.weight[dimension, rows.start] = 1


def _compute_sentence_logits(normed_states, original_logits, token_of_code):
    """Compute the logits of a sentence model. Each position's logits depend only on that position's state."""
    states = normed_states.float() / normed_states[..., CONSTANT, None] * CONSTANT_VALUE
    codes = states[..., TOKEN_CODES].detach().round().long()
    (current, back_1, back_2, _), is_digit = codes.unbind(-1), ((codes > 0) & (codes < OPENING)).unbind(-1)
    next_code = torch.where(current == 0, OPENING, 0)
    next_code = torch.where(is_digit[0] & (back_2 == OPENING), MIDDLE, next_code)
    if len(token_of_code) > CLOSING:
        next_code = torch.where(is_digit[0] & ((back_1 == MIDDLE) | (back_2 == MIDDLE)), CLOSING, next_code)
        next_code = torch.where(current == MIDDLE, torch.where(is_digit[2], back_2, back_1), next_code)
        next_code = torch.where((back_1 == MIDDLE) & is_digit[3], back_2, next_code)
    all_codes = torch.arange(len(token_of_code), device=codes.device)
    by_code = torch.where(next_code[..., None] == all_codes, 0, MIN_LOGIT)

    counts = torch.tensor(SENTENCE_COUNTS, device=codes.device)
    first_codes = torch.where(counts < 10, counts, counts // 10) + 1
    second_codes = torch.where(counts < 10, MIDDLE, counts % 10 + 1)
    by_count = -((counts - states[..., TOTAL, None]) ** 2) / 2  # [..., counts]
    for applies, is_candidate in (
        (current == OPENING, first_codes == all_codes[:, None]),
        (back_1 == OPENING, (second_codes == all_codes[:, None]) & (first_codes == current[..., None, None])),
    ):
        marginals = torch.where(is_candidate, by_count[..., None, :], MIN_LOGIT).logsumexp(dim=-1)
        by_code = torch.where(applies[..., None], marginals, by_code)
    return torch.full_like(original_logits, MIN_LOGIT).index_copy(-1, token_of_code, by_code.to(original_logits.dtype))
