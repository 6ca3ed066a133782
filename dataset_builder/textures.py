"""Two-tone patterns. Each maps points around (0, 0) to 0 for the first tone, 1 for the second, or a blend.

They use only arithmetic and square roots, whose results are the same on every platform.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dataset_builder.shapes import average_subpixels, sample_axis

DOT_RADIUS = 2.4
SAMPLE_ROWS_PER_CHUNK = 1024  # so that a large canvas needs little memory


@dataclass(frozen=True)
class Surface:
    """The sample coordinates at which a pattern is evaluated."""

    x: np.ndarray
    y: np.ndarray
    period: float  # of a repeating pattern, in pixels
    radius: float  # of the object or canvas to fill

    @property
    def distance(self) -> np.ndarray:
        return np.sqrt(self.x * self.x + self.y * self.y)

    def compute_grid_distance(self, coordinate: np.ndarray, stretch: float = 1.0) -> np.ndarray:
        """Return the distance of `coordinate` to the nearest multiple of `stretch` × period, from 0 to 0.5 of that."""
        return np.abs((coordinate / (self.period * stretch) + 0.5) % 1 - 0.5)

    def compute_band_mask(self, coordinate: np.ndarray, stretch: float = 1.0, width: float = 0.5) -> np.ndarray:
        """Return where `coordinate` is in a band. Bands repeat every `stretch` periods, with the duty cycle `width`."""
        return self.compute_grid_distance(coordinate, stretch) < width / 2


def _render_checkerboard(surface: Surface) -> np.ndarray:
    cell = 0.75 * surface.period
    return (surface.x // cell + surface.y // cell) % 2


def _render_crosshatch(surface: Surface) -> np.ndarray:
    return surface.compute_band_mask(surface.x + surface.y, 1.5, width=0.2) | surface.compute_band_mask(
        surface.x - surface.y, 1.5, width=0.2
    )


def _render_dots(surface: Surface) -> np.ndarray:
    dx, dy = (
        surface.compute_grid_distance(surface.x) * surface.period,
        surface.compute_grid_distance(surface.y) * surface.period,
    )
    # The radius does not scale with the period, so that background dots are far smaller than objects.
    return dx * dx + dy * dy < DOT_RADIUS * DOT_RADIUS


def _render_zigzag(surface: Surface) -> np.ndarray:
    return surface.compute_band_mask(
        surface.y + 1.5 * surface.period * surface.compute_grid_distance(surface.x, 1.5), 1.25
    )


def _render_bubbles(surface: Surface) -> np.ndarray:
    """Render thin, overlapping rims, all larger than an object, so that none is mistaken for one."""
    uniform = random.Random(0).random
    rims = np.zeros(surface.x.shape, dtype=bool)
    for _ in range(round(1.25 * (surface.radius / surface.period) ** 2)):
        x, y, radius = (
            (2 * uniform() - 1) * surface.radius,
            (2 * uniform() - 1) * surface.radius,
            (0.75 + uniform()) * surface.period,
        )
        if not surface.y[0, 0] - radius - 2 < y < surface.y[-1, 0] + radius + 2:
            continue
        window = np.ix_(np.abs(surface.y[:, 0] - y) < radius + 2, np.abs(surface.x[0] - x) < radius + 2)
        dx, dy = surface.x[window] - x, surface.y[window] - y
        rims[window] |= np.abs(np.sqrt(dx * dx + dy * dy) - radius) < 1
    return rims


def _render_noise(surface: Surface) -> np.ndarray:
    grain = 2
    cells = int(2 * surface.radius) // grain + 1
    tones = np.random.RandomState(0).randint(0, 2, (cells, cells))  # unlike Generator's, this stream is frozen
    # The modulo wraps the corners of a shape, which extend beyond its radius.
    row, column = (((axis + surface.radius) // grain).astype(int) % cells for axis in (surface.y, surface.x))
    return tones[row, column]


TEXTURES: dict[str, Callable[[Surface], np.ndarray]] = {
    "checkerboard": _render_checkerboard,
    "concentric circles": lambda surface: surface.compute_band_mask(surface.distance, 0.8),
    # Inverted, because a disc at the centre could be mistaken for an object.
    "concentric rings": lambda surface: ~surface.compute_band_mask(surface.distance, 1.5),
    "crosshatch": _render_crosshatch,
    "diagonal stripes": lambda surface: surface.compute_band_mask(surface.x + surface.y, 1.5),
    "dots": _render_dots,
    "horizontal stripes": lambda surface: surface.compute_band_mask(surface.y),
    "vertical stripes": lambda surface: surface.compute_band_mask(surface.x),
    "linear gradient": lambda surface: np.clip(0.5 + surface.x / (2 * surface.radius), 0, 1),
    "radial gradient": lambda surface: np.clip(1 - surface.distance / surface.radius, 0, 1),
    "zigzag": _render_zigzag,
    "bubbles": _render_bubbles,
    "noise": _render_noise,
}


def render_pattern(texture: str, half_side: int, period: float, radius: float) -> np.ndarray:
    """Return the weight of the second tone in each pixel of a square that is centred on the pattern.

    Args:
        texture: A key of `TEXTURES`.
        half_side: Half of the square's side, in pixels.
        period: The pattern's period, in pixels.
        radius: The radius of the object or canvas to fill, in pixels.
    """
    subpixels = 4 if half_side < 64 else 2 if half_side <= 512 else 1
    axis, strips = sample_axis(half_side, subpixels), []
    for start in range(0, len(axis), SAMPLE_ROWS_PER_CHUNK):
        x, y = np.meshgrid(axis, axis[start : start + SAMPLE_ROWS_PER_CHUNK])
        strips.append(average_subpixels(TEXTURES[texture](Surface(x, y, period, radius)), subpixels))
    return np.concatenate(strips)
