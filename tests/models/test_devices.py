"""Device selection on machines with GPUs, with torch's CUDA queries mocked."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from eval.models import devices, loader
from vlm_count.errors import UserError

GB = 10**9
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020)."


def create_qwen_7b_config(**overrides):
    text = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28}
    text["num_key_value_heads"] = 4
    vision = {"hidden_size": 1280, "out_hidden_size": 3584}
    return AutoConfig.for_model("qwen2_5_vl", text_config=text, vision_config=vision, **overrides)


def create_failing_function(message):
    def raise_error(*_, **__):
        raise RuntimeError(message)

    return raise_error


def mock_gpus(monkeypatch, free_gigabytes):
    def get_memory_info(index):
        return (
            (free_gigabytes[index] * GB, 85 * GB)
            if free_gigabytes[index]
            else create_failing_function("CUDA error: out of memory")()
        )

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free_gigabytes))
    monkeypatch.setattr(torch.cuda, "mem_get_info", get_memory_info)


def test_weight_size_is_estimated_from_config():
    assert devices.estimate_weight_bytes(create_qwen_7b_config(), "bfloat16", False) == pytest.approx(
        16.58 * GB, rel=0.001
    )
    nf4 = create_qwen_7b_config(quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    assert devices.estimate_weight_bytes(nf4, "bfloat16", False) == pytest.approx(5.8 * GB, rel=0.01)


@pytest.mark.parametrize(
    ("free_gigabytes", "expected"),
    [
        ([84] * 6, {"device_map": "cuda:0"}),
        ([25, 25], {"device_map": "cuda:0"}),
        ([0, 9, 84], {"device_map": "cuda:2"}),
        ([16, 3, 16, 15], {"device_map": "auto", "max_memory": {0: 16 * GB, 2: 16 * GB}}),
        ([8, 8], {"device_map": "auto"}),
        ([16], {"device_map": "auto"}),
    ],
)
def test_device_map_uses_fewest_gpus(monkeypatch, free_gigabytes, expected):
    mock_gpus(monkeypatch, free_gigabytes)
    assert (
        devices.build_device_arguments(devices.select_device("auto"), create_qwen_7b_config(), "bfloat16", False)
        == expected
    )


def test_device_map_reaches_from_pretrained(checkpoint, monkeypatch):
    mock_gpus(monkeypatch, [1, 84])
    arguments, load = {}, loader.AutoModelForImageTextToText.from_pretrained

    def load_on_cpu(*args, **kwargs):
        arguments.update(kwargs)
        return load(*args, **kwargs | {"device_map": "cpu"})

    monkeypatch.setattr(loader, "check_cuda_kernels", lambda _: None)
    handle = loader.open_model(loader.ModelSettings(model=str(checkpoint)))
    monkeypatch.setattr(loader.AutoModelForImageTextToText, "from_pretrained", load_on_cpu)
    handle.load()
    assert arguments["device_map"] == "cuda:1"


@pytest.mark.slow
def test_old_driver_requires_explicit_cpu(evaluate, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", create_failing_function(OLD_DRIVER))
    with pytest.raises(UserError, match=r"(?s)has a GPU.*too old \(found version 12020\).*--device cpu"):
        evaluate()
    assert devices.select_device("cpu") == torch.device("cpu")


@pytest.mark.slow
def test_missing_kernels_fail_before_loading(evaluate, monkeypatch):
    mock_gpus(monkeypatch, [32])
    ones, no_kernel = (
        torch.ones,
        create_failing_function("CUDA error: no kernel image is available for execution on the device"),
    )
    monkeypatch.setattr(torch, "ones", lambda *a, **k: (no_kernel if str(k.get("device")) == "cuda" else ones)(*a, **k))
    with pytest.raises(UserError, match=r"has a GPU.*no kernel image"):
        evaluate()


@pytest.mark.parametrize("hidden", [False, True])
def test_unusable_gpu_warns_unless_hidden(monkeypatch, tmp_path, capsys, hidden):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "init", create_failing_function("Torch not compiled with CUDA enabled"))
    monkeypatch.setattr(devices, "FIRST_GPU_DEVICE_FILE", tmp_path)
    monkeypatch.setattr(devices.os, "environ", {"CUDA_VISIBLE_DEVICES": ""} if hidden else {})
    assert devices.select_device("auto").type != "cuda"
    assert ("not compiled with CUDA" in capsys.readouterr().err) != hidden


@pytest.mark.parametrize(("device_map_values", "warns"), [([0, "cpu"], True), ([0, 1], False), (["cpu"], False)])
def test_offloading_logs_warning(device_map_values, warns, capsys):
    devices.warn_if_offloaded(SimpleNamespace(hf_device_map=dict(enumerate(device_map_values))))
    assert ("does not fit" in capsys.readouterr().err) == warns
