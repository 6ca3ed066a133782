"""The training loop with early stopping, and the ranking and pruning of the trained heads."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from eval.analysis.common import estimate_ratio_of_sums
from eval.analysis.tune.data import TuningExample
from eval.analysis.tune.loss import GainsLoss, Loss, Parameters
from eval.interventions.gains import GAINS
from eval.stats.clusters import Clusters
from vlm_count.errors import UserError
from vlm_count.files import write_atomically
from vlm_count.terminal import create_progress_bar

TRAIN_BATCH_SIZE = 12
VALIDATION_INTERVAL = 20  # steps
EARLY_STOPPING_PATIENCE = 3  # validations without a lower loss
FINAL_LEARNING_RATE_FACTOR = 0.1  # of the initial learning rate
KEPT_HEAD_FRACTIONS = (0.01, 0.03, 0.1, 0.2, 0.4)
INTEGRATION_STEPS = 4  # from zero gains to the trained gains, with one batch at each
RESULT_FILE = "result.pth"
TOP, RANDOM = "top", "random"


@dataclass(frozen=True)
class Schedule:
    """The examples and their order, which are the same for every fit."""

    train: Sequence[TuningExample]
    validation: Sequence[TuningExample]  # if empty, there is no early stopping, and the last step is kept
    steps: int
    seed: int
    max_seconds: float = math.inf  # of each fit, summed over resumed processes

    def compute_progress(self, step: int, seconds: float) -> float:
        """Return the completed fraction of a fit after `step` steps and `seconds`, by whichever limit is nearer."""
        return max(step / self.steps, seconds / self.max_seconds)

    def sample_batch(self, step: int) -> list[TuningExample]:
        """Return the batch of `step`. It depends on no other state, so a resumed fit continues as a fresh one would."""
        batch_size = min(TRAIN_BATCH_SIZE, len(self.train))
        epoch, batch_index = divmod(step, len(self.train) // batch_size)
        order = np.random.RandomState([self.seed, epoch]).permutation(len(self.train))
        return [self.train[index] for index in order[batch_index * batch_size : (batch_index + 1) * batch_size]]


@dataclass(frozen=True)
class TrainingResult:
    """The outcome of one fit."""

    parameters: Parameters  # at the lowest validation loss
    learning_rate: float
    validation_losses: dict[int, float]  # by step; NaN without validation examples
    seconds: float


def train_best_learning_rate(name: str, loss: Loss, schedule: Schedule, cache_directory: Path) -> TrainingResult:
    """Minimise `loss` on `schedule` with Adam at each of its learning rates, and return the best fit on validation.

    Each fit resumes from an optimizer checkpoint in `cache_directory`. `name` labels that file and the progress bar.
    """
    results = [
        _train_parameters(name, loss, schedule, learning_rate, cache_directory / f"{name}-{learning_rate}.pt")
        for learning_rate in loss.learning_rates
    ]
    return min(results, key=lambda result: min(result.validation_losses.values()))


def load_or_train(fit_directory: Path, train: Callable[[], TrainingResult]) -> TrainingResult:
    """Return the result that is stored in `fit_directory`, after storing that of `train` if there is none.

    The optimizer checkpoints in `fit_directory` are then deleted, since they are several times larger.
    """
    path = fit_directory / RESULT_FILE
    if not path.is_file():
        result = train()
        with write_atomically(path) as file:
            torch.save(vars(result), file)
    for checkpoint_path in fit_directory.glob("*.pt"):
        checkpoint_path.unlink()
    return TrainingResult(**torch.load(path, weights_only=True))


@torch.no_grad()
def compute_losses(loss: Loss, parameters: Parameters, examples: Sequence[TuningExample]) -> Tensor:
    """Return the `loss` of each of `examples` under `parameters`, without gradients."""
    return torch.cat([losses.cpu() for losses in loss.iter_losses(parameters, examples)])


def accumulate_gradients(loss: Loss, parameters: Parameters, examples: Sequence[TuningExample]) -> None:
    """Add the gradient of the mean `loss` over `examples` to `parameters`.

    Raises:
        UserError: If a gradient is missing or not finite.
    """
    for losses in loss.iter_losses(parameters, examples):
        (losses.sum() / len(examples)).backward()
    if not all(tensor.grad is not None and tensor.grad.isfinite().all() for tensor in parameters.values()):
        raise UserError("The gradients are not finite. If the model ran in float16, try --dtype bfloat16 or float32.")


def _train_parameters(
    name: str, loss: Loss, schedule: Schedule, learning_rate: float, checkpoint_path: Path
) -> TrainingResult:
    state: dict[str, Any] = {"parameters": loss.init_parameters(), "losses": {}, "seconds": 0.0}
    if checkpoint_path.is_file():
        state |= torch.load(checkpoint_path, weights_only=True)
    parameters, losses = {key: value.requires_grad_() for key, value in state["parameters"].items()}, state["losses"]
    optimizer = torch.optim.Adam(parameters.values())
    if "optimizer" in state:
        optimizer.load_state_dict(state["optimizer"])

    def validate_and_save(step: int) -> None:
        losses[step] = (
            float(compute_losses(loss, parameters, schedule.validation).mean()) if schedule.validation else math.nan
        )
        if _find_best_step(losses) == step:
            state["best"] = {key: value.detach().clone() for key, value in parameters.items()}
        with write_atomically(checkpoint_path) as file:
            torch.save(state | {"optimizer": optimizer.state_dict()}, file)

    if not losses:
        validate_and_save(0)
    step, patience_steps = max(losses), EARLY_STOPPING_PATIENCE * VALIDATION_INTERVAL
    progress, label = schedule.compute_progress(step, state["seconds"]), f"Fitting {name} at rate {learning_rate}"
    # Under a time limit, the step count is not known in advance.
    total, unit = (schedule.steps, "step") if math.isinf(schedule.max_seconds) else (100, "%")
    with create_progress_bar(label, total, unit, round(total * min(progress, 1))) as progress_bar:
        while progress < 1 and max(losses) - _find_best_step(losses) < patience_steps:
            start_time, decay = time.monotonic(), 1 - (1 - FINAL_LEARNING_RATE_FACTOR) * progress
            optimizer.param_groups[0]["lr"] = learning_rate * decay
            optimizer.zero_grad()
            accumulate_gradients(loss, parameters, schedule.sample_batch(step))
            optimizer.step()
            step += 1
            state["seconds"] += time.monotonic() - start_time
            progress = schedule.compute_progress(step, state["seconds"])
            if step % VALIDATION_INTERVAL == 0 or progress >= 1:
                validate_and_save(step)
            if schedule.validation:
                progress_bar.set_postfix_str(
                    f"validation loss {losses[0]:.2f} → {losses[max(losses)]:.2f}", refresh=False
                )
            progress_bar.update(round(total * min(progress, 1)) - progress_bar.n)
    return TrainingResult(state["best"], learning_rate, losses, state["seconds"])


def _find_best_step(losses: dict[int, float]) -> int:
    """Return the step with the lowest of the validation `losses`, or the last step if there is no validation."""
    return max(losses) if math.isnan(losses[0]) else min(losses, key=losses.__getitem__)


def rank_heads(loss: GainsLoss, gains: Tensor, schedule: Schedule) -> pd.DataFrame:
    """Rank the heads by how much their `gains` reduce the training `loss` on `schedule`, by integrated gradients."""
    gradient = torch.zeros_like(gains)
    for step in range(INTEGRATION_STEPS):
        interpolated = (gains * (step + 0.5) / INTEGRATION_STEPS).requires_grad_()
        accumulate_gradients(loss, {GAINS: interpolated}, schedule.sample_batch(step))
        assert interpolated.grad is not None
        gradient += interpolated.grad / INTEGRATION_STEPS
    layers, heads = np.indices(gains.shape).reshape(2, -1)
    columns = {"log_gain": gains, "gain": gains.exp(), "attribution": -gains * gradient}
    table = pd.DataFrame(
        {"layer": layers, "head": heads} | {name: values.flatten().numpy() for name, values in columns.items()}
    )
    table = table.sort_values("attribution", ascending=False, kind="stable", ignore_index=True)
    return table.assign(rank=table.index + 1)


def evaluate_head_pruning(loss: GainsLoss, gains: Tensor, ranking: pd.DataFrame, schedule: Schedule) -> pd.DataFrame:
    """Estimate the fraction of the reduction in `loss` that remains when only some heads keep their `gains`.

    The top heads of `ranking` are compared with as many random heads, on the validation examples of `schedule`,
    which did not affect the ranking.
    """
    clusters = Clusters.from_rows(pd.DataFrame({"layout_id": [example.layout_id for example in schedule.validation]}))

    def compute_pruned_losses(kept_heads: pd.DataFrame) -> np.ndarray:
        is_kept = np.zeros(gains.shape, dtype=bool)
        is_kept[kept_heads["layer"], kept_heads["head"]] = True
        losses = compute_losses(loss, {GAINS: gains * torch.from_numpy(is_kept)}, schedule.validation)
        return clusters.sum_values(losses.numpy())

    baseline_losses = compute_pruned_losses(ranking[:0])
    total_reduction = baseline_losses - compute_pruned_losses(ranking)
    orders = {TOP: ranking, RANDOM: ranking.sample(frac=1, random_state=schedule.seed)}
    sizes, records = sorted({math.ceil(fraction * len(ranking)) for fraction in KEPT_HEAD_FRACTIONS}), []
    with create_progress_bar("Pruning heads", len(sizes), "size") as progress_bar:
        for size in sizes:
            for kind, order in orders.items():
                reduction = baseline_losses - compute_pruned_losses(order[:size])
                records.append({"kept": kind, "heads": size} | estimate_ratio_of_sums(reduction, total_reduction))
            progress_bar.update()
    return pd.DataFrame(records)
