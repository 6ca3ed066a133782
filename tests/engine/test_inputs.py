"""Preprocessing and prefetching of inputs."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from eval.engine import inputs
from tests.helpers.engine import QUESTIONS, assert_equals_reference, create_image, create_jobs, create_test_engine
from tests.helpers.tiny_models import create_tiny_model
from vlm_count.threads import MemoryLimiter, map_with_prefetch


@pytest.mark.parametrize("share", ["prefix", "image", "nothing"])
def test_threaded_prefetch_equals_reference(share, monkeypatch):
    model, processor = create_tiny_model("qwen2_5_vl")
    engine, threads, prepare = (
        create_test_engine(model, processor, share=share, batch_size=2),
        set(),
        inputs.prepare_job,
    )
    monkeypatch.setattr(inputs, "prepare_job", lambda *a, **k: threads.add(threading.get_ident()) or prepare(*a, **k))
    monkeypatch.setattr(inputs, "MAX_PREFETCH_IMAGES", 2)
    engine.uses_prefetch = True
    jobs = create_jobs([(56, 56)] * 6, QUESTIONS[:2])
    for job in jobs[::2]:
        job.requests.reverse()  # prompts of different lengths in one batch
    assert_equals_reference(engine, model, processor, jobs)
    assert threads
    assert threading.get_ident() not in threads


def test_batch_padding_is_thread_safe(monkeypatch):
    model, processor = create_tiny_model("qwen2_5_vl")
    prompt_processor, image = (
        create_test_engine(model, processor, share="nothing").prompt_processor,
        create_image((56, 56)),
    )
    tokenizer_class = type(processor.tokenizer)
    set_padding, interrupted = tokenizer_class.set_truncation_and_padding, []

    def set_padding_and_switch_thread(*args, **kwargs):
        set_padding(*args, **kwargs)
        if threading.current_thread() is threading.main_thread():
            interrupted.append(pool.submit(prompt_processor.process_image, image, QUESTIONS[:1]))
            wait(interrupted, timeout=0.3)

    monkeypatch.setattr(tokenizer_class, "set_truncation_and_padding", set_padding_and_switch_thread)
    with ThreadPoolExecutor(1) as pool:
        mask = prompt_processor.build_batch([image, image], QUESTIONS[:2])["attention_mask"]
    assert (mask[0, 0], mask[1, 0]) == (1, 0)
    assert interrupted[0].result().prompts[QUESTIONS[0]].inputs["attention_mask"].all()


def test_prefetch_respects_memory_limit():
    sizes, computed_sizes = [1] * 30 + [100] * 60, []
    results = map_with_prefetch(
        lambda size: computed_sizes.append(size) or size, sizes, 3, 48, MemoryLimiter(250, lambda size: size)
    )
    for index, size in enumerate(results):
        assert size == sizes[index]
        assert sum(computed_sizes) - sum(sizes[: index + 1]) < 250 + 4 * 100
    assert len(computed_sizes) == len(sizes)


def test_failed_run_leaves_no_threads(monkeypatch):
    model, processor = create_tiny_model("qwen2_5_vl")
    engine, initial_threads = create_test_engine(model, processor, batch_size=2), set(threading.enumerate())
    engine.uses_prefetch, prepared, prepare = True, [], inputs.prepare_job
    monkeypatch.setattr(inputs, "MAX_PREFETCH_BYTES", 1)
    monkeypatch.setattr(inputs, "prepare_job", lambda *a, **k: prepared.append(1) or prepare(*a, **k))
    model.lm_head.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        list(engine.run_jobs(create_jobs([(56, 56)] * 60)))
    assert len(prepared) < 12
    assert not [thread for thread in set(threading.enumerate()) - initial_threads if not thread.daemon]


@pytest.mark.parametrize(
    ("family", "arguments", "warning_count"),
    [("qwen2_5_vl", {}, 1), ("qwen2_5_vl", {"max_pixels": 40000}, 0), ("llava", {}, 0)],
)
def test_max_pixels_is_suggested_once(family, arguments, warning_count, monkeypatch, capsys):
    monkeypatch.setattr(inputs, "IMAGE_TOKEN_WARNING_THRESHOLD", 10)
    engine = create_test_engine(*create_tiny_model(family), processor_args=arguments, max_new_tokens=1)
    list(engine.run_jobs(create_jobs([(56, 56), (168, 112), (168, 112)], QUESTIONS[:1])))
    stderr = capsys.readouterr().err
    assert (
        stderr.count("--processor-arg max_pixels=") == stderr.count("168×112 pixels becomes 24 tokens") == warning_count
    )
