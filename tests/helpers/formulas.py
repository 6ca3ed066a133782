"""Reference computations on one unpadded, uncached sequence: attention formulas and token receptive fields."""

import torch
from PIL import Image

from benchmarks.reference import use_eager_attention
from tests.helpers.engine import build_reference_inputs, encode_image, open_image


def scale_weights(weights, is_image, factors):
    changed = weights * factors
    return changed / changed.sum(dim=-1, keepdim=True)


def create_amplify_formula(factor):
    return lambda weights, is_image: scale_weights(weights, is_image, torch.where(is_image, factor, 1.0))


def focus_weights(weights, is_image):
    return scale_weights(weights, is_image, is_image)


def create_balance_formula(target):
    def balance_weights(weights, is_image):
        inside, outside = ((weights * keys).sum(dim=-1, keepdim=True) for keys in (is_image, ~is_image))
        changed = weights * torch.where(is_image, target / inside, (1 - target) / outside)
        return torch.where(outside > 0, changed, weights)

    return balance_weights


def compute_formula_logits(model, processor, image, question, reply_tokens, rule):
    """Return the logits at the reply's positions. `rule(layer)` is None or (formula, queries, heads)."""
    inputs = dict(build_reference_inputs(processor, image, question))
    prompt_length = inputs["input_ids"].shape[1]
    is_image = torch.nn.functional.pad(inputs["input_ids"][0] == model.config.image_token_id, (0, len(reply_tokens)))
    for name, value in inputs.items():
        if name == "input_ids":
            inputs[name] = torch.cat([value, reply_tokens[None]], dim=1)
        elif value.shape == (1, prompt_length):
            fill = name == "attention_mask" or model.config.model_type == "paligemma"
            inputs[name] = torch.nn.functional.pad(value, (0, len(reply_tokens)), value=int(fill))
    first_query = {"all": 0, "text": int(is_image.nonzero().max()) + 1, "reply": prompt_length - 1}

    def edit_weights(layer, weights):
        if rule(layer) is None:
            return weights
        formula, queries, heads = rule(layer)
        rows = (torch.arange(len(is_image)) >= first_query[queries])[:, None]
        rows = rows & ((weights * is_image).sum(dim=-1, keepdim=True) > 0)
        if heads is not None:
            rows = rows & torch.isin(torch.arange(weights.shape[1]), torch.tensor(heads))[:, None, None]
        return torch.where(rows, formula(weights, is_image), weights)

    with torch.no_grad(), use_eager_attention(model, edit_weights):
        return model(**inputs, use_cache=False).logits[0, prompt_length - 1 :]


def create_layer_rule(layers, formula, queries="all", heads=None):
    """Return a rule for `compute_formula_logits` that applies `formula` in `layers`."""
    return lambda layer: (formula, queries, heads) if layer in layers else None


def exclude_image_suffix(rule):
    """Molmo 2's image attends to the <im_col> and <im_end> after its last token, so `queries=text` starts later."""

    def get_layer_rule(layer):
        if rule(layer) is None or rule(layer)[1] != "text":
            return rule(layer)
        formula, queries, heads = rule(layer)

        def apply_after_suffix(weights, is_image):
            is_text = torch.arange(len(is_image)) > is_image.nonzero().max() + 2
            return torch.where(is_text[:, None], formula(weights, is_image), weights)

        return apply_after_suffix, queries, heads

    return get_layer_rule


def assert_matches_formula(model, processor, job, request, logits, rule):
    rule = exclude_image_suffix(rule) if model.config.model_type == "molmo2" else rule
    reply = logits.argmax(dim=-1)[:-1]
    expected = compute_formula_logits(model, processor, open_image(job.image), request.question, reply, rule)
    torch.testing.assert_close(
        logits, expected, atol=5e-4, rtol=5e-4, msg=lambda text: f"{request.intervention}: {text}"
    )


def create_corner_mask(size):
    """Return a PNG mask of `size` with one small off-centre rectangle."""
    mask = Image.new("L", size)
    mask.paste(255, (size[0] * 3 // 10, size[1] // 2, size[0] // 2, size[1] * 2 // 3))
    return encode_image(mask)


def disable_vision_attention(model):
    """Zero the vision tower's attention output, so that a token depends only on its pixels. Return `model`."""
    for name, module in model.named_modules():
        in_vision = "vision" in name or "visual" in name
        if (
            in_vision
            and ("att" in name)
            and name.rpartition(".")[2] in ("proj", "out_proj", "o_proj", "projection_layer")
        ):
            torch.nn.init.zeros_(getattr(module, "linear", module).weight)  # Gemma 4 wraps its projections
    return model


def measure_token_changes(model, prompt_processor, size, box):
    """Return how far each image token's embedding moves when `box` turns red in an image of `size`."""
    embeddings = []
    model.get_decoder().register_forward_pre_hook(
        lambda _, a, k: embeddings.append(k["inputs_embeds"]), with_kwargs=True
    )
    for color in ("gray", "red"):
        image = Image.new("RGB", size, "gray")
        image.paste(color, box)
        inputs = prompt_processor.build_batch([image], ["?"])
        with torch.no_grad():
            model(**inputs)
    return (embeddings[0] - embeddings[1]).norm(dim=-1)[inputs["input_ids"] == model.config.image_token_id].numpy()
