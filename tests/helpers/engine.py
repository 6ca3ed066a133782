"""Run tiny models through the engine, and through `model.generate` as the reference."""

import io
from collections import defaultdict
from contextlib import ExitStack

import numpy as np
import torch
from PIL import Image

from eval.config import Settings
from eval.engine.local import LocalEngine
from eval.engine.memory import compute_batch_limits
from eval.engine.sequence import EngineContext
from eval.engine.types import GenerationRequest, Job
from eval.engine.validation import SelfCheck
from eval.models.processor import PromptProcessor

QUESTIONS = [
    "Count the number of black color circles in this image with white background.",
    "Count the number of objects.",
    "Count the number of solid black color circles in this image with plain white background. Answer the count",
]
SIZES = [(170, 90), (170, 90), (60, 150), (112, 112)]


def create_image(size, seed=0):
    blocks = np.random.RandomState(seed).randint(0, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def encode_image(image):
    content = io.BytesIO()
    image.save(content, "PNG")
    return content.getvalue()


def open_image(content):
    return Image.open(io.BytesIO(content))


def create_jobs(sizes=SIZES, questions=QUESTIONS, reweightings=(None,), mask=lambda size: None):
    return [
        Job(
            encode_image(create_image(size, seed)),
            [
                GenerationRequest(f"{seed}/{text}", text, intervention, mask(size))
                for intervention in reweightings
                for text in questions
            ],
            seed,
        )
        for seed, size in enumerate(sizes)
    ]


def create_test_engine(model, processor, recorders=(), **options):
    settings = Settings(model="tiny", **{"max_new_tokens": 5} | options)
    prompt_processor = PromptProcessor(processor, model.config, settings)
    prompt_processor.validate_settings()
    return LocalEngine(model, prompt_processor, settings, recorders)


@torch.no_grad()
def create_self_check(model, processor):
    engine = create_test_engine(model, processor, share="nothing")
    return SelfCheck(
        EngineContext(
            model, engine.prompt_processor, engine.stop_criteria, compute_batch_limits(model, 1, batch_size=8)
        )
    )


def run_engine(engine, jobs):
    """Return {request: (output, logits of each step)}."""
    logits = defaultdict(list)
    replies = list(engine.run_jobs(jobs, lambda request, row: logits[request].append(row.clone())))
    assert len(replies) == sum(len(job.requests) for job in jobs)
    # A row that ran out of memory starts again, so only its last steps count.
    return {
        reply.request: (reply, torch.stack(logits[reply.request][-len(reply.tokens) - (not reply.cut_off) :]))
        for reply in replies
    }


def build_reference_inputs(processor, image, question, **options):
    if not processor.chat_template:
        inputs = processor(images=image, text=f"<image>answer en {question}", return_tensors="pt")
        return {name: value for name, value in inputs.items() if name != "labels"}
    content = [{"type": "image", "image": image}, {"type": "text", "text": question}]
    return processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )


def append_reply_tokens(model, inputs, tokens):
    """Return the reference `inputs` with `tokens` appended as the reply."""
    fills = {"attention_mask": 1, "token_type_ids": int(model.config.model_type == "paligemma")}
    shape, extended_inputs = inputs["input_ids"].shape, dict(inputs)
    for name, value in inputs.items():
        if value.shape == shape:
            extended_inputs[name] = torch.nn.functional.pad(value, (0, len(tokens)), value=fills.get(name, 0))
    extended_inputs["input_ids"][0, shape[1] :] = torch.tensor(tokens, dtype=torch.long)
    return extended_inputs


def get_token_roles(model, processor, inputs, question):
    """Return masks of the prompt's image tokens, and of the shortest span that contains `question`."""
    ids = inputs["input_ids"][0].numpy()
    is_image, is_question = ids == model.config.image_token_id, np.zeros(len(ids), dtype=bool)
    end = next(end for end in range(len(ids) + 1) if question in processor.decode(ids[:end]))
    start = next(start for start in range(end, -1, -1) if question in processor.decode(ids[start:end]))
    is_question[start:end] = True
    return is_image, is_question


def generate_reference(model, processor, image, question, tokens=5, **options):
    inputs = {
        name: value.to(model.device)
        for name, value in build_reference_inputs(processor, image, question, **options).items()
    }
    output = model.generate(
        **inputs, max_new_tokens=tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    generated = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    ends = np.atleast_1d(model.generation_config.eos_token_id)
    text = processor.decode(generated[:-1] if generated[-1] in ends else generated, skip_special_tokens=True)
    return text, torch.cat(output.logits)


@torch.no_grad()
def compute_reference_states(model, inputs):
    """Return the states [positions, layers + 1, width], the logits and the head outputs by layer, from torch hooks."""
    states, heads, layers = [], {}, model.get_decoder().layers
    with ExitStack() as hooks:
        for index, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, args: states.append(args[0][0].clone())))
            if hasattr(layer, "self_attn"):
                hook = layer.self_attn.o_proj.register_forward_pre_hook
                hooks.enter_context(hook(lambda _, args, index=index: heads.update({index: args[0][0]})))
        hooks.enter_context(layers[-1].register_forward_hook(lambda _, __, output: states.append(output[0])))
        logits = model(**inputs, use_cache=False).logits[0]
    return torch.stack(states, dim=1).numpy(), logits.numpy(), heads


def assert_same_output(actual, reference, tolerance=2e-4):
    (reply, logits), (text, expected) = actual, reference
    torch.testing.assert_close(logits, expected, atol=tolerance, rtol=tolerance)
    assert reply.text == text


def assert_equals_reference(engine, model, processor, jobs, tokens=5):
    outputs = run_engine(engine, jobs)
    for job in jobs:
        for request in job.requests:
            assert_same_output(
                outputs[request], generate_reference(model, processor, open_image(job.image), request.question, tokens)
            )
    return outputs
