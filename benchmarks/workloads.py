"""The named workloads of the benchmarks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.random_qwen import create_random_qwen
from dataset_builder.configs import CONFIGS
from dataset_builder.defaults import MAIN
from dataset_builder.rows import render_rows
from eval.engine.types import GenerationRequest, Job
from eval.interventions.spec import build_sweep
from vlm_count.threads import count_usable_cores, map_with_prefetch

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
NO_TILING = {"do_image_splitting": False}
SWEEP = [
    f"{name}:layers={layers}"
    for name in ("amplify", "suppress", "balance")
    for layers in ("all", "early", "middle", "late")
]


@dataclass(frozen=True)
class Workload:
    """A model, and the images, prompts and interventions to run on it."""

    model: str  # smolvlm, or qwen/N for Qwen2.5-VL-7B's shape at 1/N of its width
    image_count: int
    prompts_per_image: int = 5
    reweight: Sequence[str] = ()
    processor_args: dict[str, Any] = field(default_factory=dict)
    batch_sizes: tuple[int, ...] = (1, 5, 20)  # the candidates for the reference loop
    reference_image_count: int | None = None  # limits the reference loop, if it is too slow for all images
    layer_count: int | None = None  # overrides the depth of Qwen's vision encoder and decoder

    @property
    def max_new_tokens(self) -> int:
        """The token limit of each reply."""
        return 32 if self.model == "smolvlm" else 5

    def load_model(self) -> tuple[Any, Any]:
        """Return the model, on a GPU if there is one, and its processor."""
        device = "cuda" if torch.cuda.is_available() else "cpu"
        if self.model != "smolvlm":
            return create_random_qwen(int(self.model.partition("/")[2]), torch.bfloat16, device, self.layer_count)
        model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32, device_map=device)
        return model, AutoProcessor.from_pretrained(SMOLVLM)

    def build_jobs(self, seed: int) -> list[Job]:
        """Build one job for each image, drawn with `seed` and spread over the grid's counts and conditions."""
        interventions = [None, *build_sweep(self.reweight, with_controls=False)]
        grid = CONFIGS[MAIN]
        examples = [(layout, example) for layout in grid.iter_layouts(seed, 1) for example in grid.draw(layout)]
        jobs = []
        sampled = examples[:: max(1, len(examples) // self.image_count - 3)][: self.image_count]
        for rendered in map_with_prefetch(lambda pair: render_rows(*pair), sampled, count_usable_cores()):
            rows = rendered.rows[: self.prompts_per_image]
            requests = [
                GenerationRequest(row["id"], row["question"], intervention, row["mask"]["bytes"])
                for intervention in interventions
                for row in rows
            ]
            jobs.append(Job(rows[0]["image"]["bytes"], requests))
        return jobs


CPU_WORKLOADS = {
    "smolvlm": Workload("smolvlm", 8, processor_args=NO_TILING),
    "smolvlm-tiled": Workload("smolvlm", 1, batch_sizes=(1, 5)),
    "qwen": Workload("qwen/4", 8),
    "smolvlm-one-prompt": Workload("smolvlm", 20, prompts_per_image=1, processor_args=NO_TILING),
    "qwen-one-prompt": Workload("qwen/4", 20, prompts_per_image=1),
    "smolvlm-sweep": Workload("smolvlm", 2, reweight=SWEEP, processor_args=NO_TILING, batch_sizes=(1, 5, 10)),
    "qwen-sweep": Workload("qwen/4", 2, reweight=SWEEP, batch_sizes=(1, 5, 10)),
}
GPU_WORKLOADS = {
    "qwen-7b": Workload("qwen/1", 2000, batch_sizes=(20, 40, 80, 160), reference_image_count=64),
    "qwen-7b-sweep": Workload("qwen/1", 64, reweight=SWEEP, batch_sizes=(20, 40, 80), reference_image_count=16),
}
REHEARSAL = Workload(
    "qwen/4", 2, prompts_per_image=2, processor_args={"max_pixels": 112 * 112}, batch_sizes=(2, 4), layer_count=1
)
WORKLOADS = CPU_WORKLOADS | GPU_WORKLOADS | {"rehearsal": REHEARSAL}
