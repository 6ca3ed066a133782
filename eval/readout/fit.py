"""Fitting a read-out to the features of labelled images."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import poisson_nll_loss

from eval.readout.features import ImageFeatures
from eval.readout.grids import StateGrid
from eval.readout.head import DensityHead, count_peaks
from eval.readout.model import Readout
from vlm_count.errors import UserError

STEPS_PER_ROOT_IMAGE = 100  # the step count is this times the square root of the image count
IMAGES_PER_STEP = 2
LEARNING_RATE, WEIGHT_DECAY, WARMUP_STEPS = 1e-2, 0.05, 20
MAX_GRADIENT_NORM = 50.0
OFFSET_NOISE = 0.3  # the standard deviation of an offset that all cells of a grid share, as with a change of lighting
POINT_SIGMA = 1.0  # in cells
PCA_SAMPLE_SIZE = 8192  # cells
MAX_CACHED_GRIDS = 1024  # of components, at most 1 MB each
PEAK_CHECK_EXAMPLES, MAX_PEAK_COUNT_BIAS, PEAK_WEIGHT = 64, 0.1, 0.5
MIN_MEAN_COUNT = 0.1  # for a label that is absent from nearly all images


@dataclass(frozen=True, eq=False)
class ReadoutExample:
    """The true count of one label in one image. The examples of one image share one `features` object.

    `points` are [x, y] pixels of the upright image. They are used only if there is one for each object.
    """

    features: ImageFeatures
    label: str
    count: int
    points: Sequence[Sequence[float]] | None = None


def fit_readout(examples: Sequence[ReadoutExample], seed: int = 0) -> Readout:
    """Fit a read-out to `examples`, on the CPU. `seed` seeds its initial weights and its batches.

    Raises:
        UserError: `examples` is empty.
    """
    if not examples:
        raise UserError("A read-out needs at least one example, got none.")
    examples_by_image: dict[ImageFeatures, list[ReadoutExample]] = defaultdict(list)
    examples_by_label: dict[str, list[ReadoutExample]] = defaultdict(list)
    for example in examples:
        examples_by_image[example.features].append(example)
        examples_by_label[example.label].append(example)
    labels = tuple(sorted(examples_by_label))
    mean_counts = [fmean(example.count for example in examples_by_label[label]) for label in labels]
    grids = [grid for features in examples_by_image for grid in features.grids]
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        readout = Readout(labels, _create_head(grids, mean_counts))
        _train_head(readout, list(examples_by_image.values()))
        for index, label in enumerate(readout.labels):
            readout.head.peak_weights[index] = _select_peak_weight(readout.head, index, examples_by_label[label])
    return readout


@torch.no_grad()
def _create_head(grids: list[StateGrid], mean_counts: list[float]) -> DensityHead:
    """Return a head whose projection is fitted to `grids`, and which starts by predicting `mean_counts`."""
    head = DensityHead(grids[0].states.shape[-1], len(mean_counts))
    cells = [grid.states.flatten(0, 1) for grid in grids]
    sample_size = math.ceil(PCA_SAMPLE_SIZE / len(grids))
    head.fit_projection(torch.cat([states[torch.randperm(len(states))[:sample_size]] for states in cells]).float())
    densities = torch.tensor(mean_counts).clamp(min=MIN_MEAN_COUNT) / fmean(map(len, cells))
    head.output.bias.copy_(densities + (-(-densities).expm1()).log())  # the inverse of softplus
    head.output.weight.zero_()
    return head


def _train_head(readout: Readout, images: list[list[ReadoutExample]]) -> None:
    head, step_count = readout.head, math.ceil(STEPS_PER_ROOT_IMAGE * math.sqrt(len(images)))
    optimizer = torch.optim.AdamW(head.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / WARMUP_STEPS) * (1 - step / step_count)
    )

    @lru_cache(MAX_CACHED_GRIDS)
    def get_components(grid: StateGrid) -> Tensor:
        return head.project_states(grid.states).half()

    sampler = torch.utils.data.RandomSampler(images, num_samples=step_count * IMAGES_PER_STEP)
    for image_indices in torch.utils.data.BatchSampler(sampler, IMAGES_PER_STEP, drop_last=False):
        losses = []
        for examples in (images[index] for index in image_indices):
            grids = examples[0].features.grids
            grid = grids[int(torch.randint(len(grids), ()))]
            densities = _forward_augmented(head, get_components(grid))
            for example in examples:
                density = densities[..., readout.get_label_index(example.label)]
                losses.append(_compute_loss(density, grid, example))
        optimizer.zero_grad()
        torch.stack(losses).mean().backward()
        torch.nn.utils.clip_grad_norm_(head.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        scheduler.step()


def _forward_augmented(head: DensityHead, components: Tensor) -> Tensor:
    """Run `head` on randomly flipped and offset `components`, and flip the result back. It needs no tower pass."""
    axes = [axis for axis in (0, 1) if torch.rand(()) < 0.5]
    offsets = OFFSET_NOISE * torch.randn(components.shape[-1])
    return head(components.flip(axes).float().add_(offsets)).flip(axes)


def _compute_loss(density: Tensor, grid: StateGrid, example: ReadoutExample) -> Tensor:
    """Return the Poisson loss of each cell of `density` if the objects are located, and otherwise that of its sum."""
    if (target := render_density(grid, example)) is None:
        density, target = density.sum(), torch.tensor(float(example.count))
    return poisson_nll_loss(density, target, log_input=False, reduction="sum")


@torch.no_grad()
def _select_peak_weight(head: DensityHead, label_index: int, examples: list[ReadoutExample]) -> float:
    """Return `PEAK_WEIGHT` if the peaks in a sample of `examples` are about as many as the objects, and otherwise 0.

    Where objects are small or crowded, their peaks merge. Without points, the density has no reason to peak.
    """
    located = [example for example in examples if example.points is not None]
    peak_count = true_count = 0
    for example in located[:: max(1, len(located) // PEAK_CHECK_EXAMPLES)]:
        for grid in example.features.grids:
            peak_count += count_peaks(head(head.project_states(grid.states))[..., label_index])
            true_count += example.count
    return PEAK_WEIGHT if abs(peak_count - true_count) < MAX_PEAK_COUNT_BIAS * true_count else 0.0


def render_density(grid: StateGrid, example: ReadoutExample) -> Tensor | None:
    """Return the true density of `example` on `grid`, [rows, columns], or None if the objects cannot be located.

    Each point is a Gaussian with a mass of 1 inside the grid, even if it is at the border or has been cropped away.
    """
    if grid.box is None or example.points is None or len(example.points) != example.count:
        return None
    left, top, right, bottom = grid.box
    x, y = torch.tensor(example.points, dtype=torch.float32).reshape(-1, 2).T
    rows, columns, _ = grid.states.shape
    row_weights = _spread_over_cells((y / example.features.height - top) / (bottom - top), rows)
    column_weights = _spread_over_cells((x / example.features.width - left) / (right - left), columns)
    return row_weights.T @ column_weights


def _spread_over_cells(fractions: Tensor, cell_count: int) -> Tensor:
    """Return [points, cells] weights along one axis, for points at `fractions` of its length."""
    distances = torch.arange(cell_count) + 0.5 - fractions.clamp(0, 1)[:, None] * cell_count
    weights = (-0.5 * (distances / POINT_SIGMA).square()).softmax(dim=1)
    return torch.threshold(weights, 1e-8, 0)  # subnormal products are slow
