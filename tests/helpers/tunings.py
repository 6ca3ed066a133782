"""Small tunings of each method, written directly in the stored format."""

import peft
import torch

from eval.config import validate_settings
from eval.data.loader import load_samples
from eval.engine import EngineFactory
from eval.interventions import provenance
from eval.interventions.gains import GAINS, GainsHeader, write_gains
from eval.interventions.tuning import READOUT_FILE, assign_labels, write_manifest
from eval.readout import ReadoutExample, collect_features, fit_readout
from tests.helpers.custom_datasets import write_files

HELD_OUT = [(3, 3 + index % 3) for index in range(12)]  # errors of 0, 1 and 2
PROMPT_OPTIONS = {
    "system_prompt": "Be exact.",
    "instruction": "Digits only.",
    "processor_args": {"do_normalize": False},
}
ROW_OPTIONS = {"class_names": {"RBC": "red cells"}, "group_pattern": r"(.+)_\d+"}


def write_photos(directory, seeds):
    """Write one image for each file name of `seeds`, with a count of RBC and of cats."""
    rows = "".join(f"{name},{seed % 5 + 1},RBC\n{name},{seed % 3 + 20},cats\n" for name, seed in seeds.items())
    write_files(directory, seeds | {"metadata.csv": f"file_name,count,label\n{rows}"})
    return directory


def write_tunings(checkpoint, directory):
    """Return the `out` of each method, by method. All are tuned on `directory`/photos."""
    photos = write_photos(directory / "photos", {f"site{seed}_1.png": seed for seed in range(4)})
    settings = validate_settings(model=str(checkpoint), dataset=str(photos), **PROMPT_OPTIONS, **ROW_OPTIONS)
    samples, factory = load_samples(settings), EngineFactory(settings)
    engine, labels = factory.create_engine(max_cache_mode="nothing"), assign_labels(samples)
    fingerprint, config = provenance.compute_weight_fingerprint(engine.model), engine.model.config
    header = GainsHeader(
        control=None,
        queries="text",
        model=checkpoint.name,
        commit=None,
        model_type=config.model_type,
        sizes=provenance.get_decoder_sizes(config),
        trained_on="4 images of photos, with counts from 1 to 22, do_normalize=False",
        pictures=[digest[: provenance.DIGEST_LENGTH] for digest in samples.image_digests],
        recipe="test",
        dtype="float32",
        processor_settings=provenance.get_processor_settings(factory.prompt_processor),
        groups=[provenance.compute_group_digest("photos", group) for group in samples.rows["layout_id"]],
    )
    outs = {"gains": directory / "gains.safetensors", "readout": directory / "head", "lora": directory / "adapter"}
    write_gains(outs["gains"], header, fingerprint | {GAINS: torch.full(header.sizes[:2], 3.0)})

    features = collect_features(engine, [photos / name for name in samples.rows["file_name"]])
    outs["readout"].mkdir()
    fit_readout(list(map(ReadoutExample, features, labels, samples.rows["count"], strict=True))).save(
        outs["readout"] / READOUT_FILE
    )

    torch.manual_seed(0)
    lora_config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], lora_alpha=64, init_lora_weights=False)
    peft.get_peft_model(engine.model, lora_config).save_pretrained(outs["lora"])

    for method, out in outs.items():
        write_manifest(
            out,
            method,
            record=header,
            settings=settings,
            weights_digest=factory.model_handle.weights_digest,
            fingerprint=fingerprint,
            dataset_name="photos",
            labels=dict(zip(labels, samples.rows["question"], strict=True)),
            held_out={"red cells": HELD_OUT, "cats": HELD_OUT[:8]},
        )
    return outs
