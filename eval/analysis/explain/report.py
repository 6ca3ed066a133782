"""The result of `explain`, as heat maps, arrays and a table."""

import json
import math
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageOps

from eval.analysis.explain.attribution import compute_agreement
from eval.models.geometry import View, render_pixel_map
from eval.plots.style import encode_figure_files, parse_figure_formats, write_files
from eval.reports.format import format_number, format_table
from vlm_count.terminal import sanitize_text

MAX_MAP_SIDE_PIXELS = 1024
MAX_COLUMNS = 5
MAX_LAYER_TILES = 10
TILE_WIDTH_INCHES = 2.7
COLORBAR_WIDTH_INCHES = 1.2
ATTENTION_UNIT = "attention per area (mean = the image's share)"
ANSWER_MAPS = ("attention", "relevance")  # the other maps are those of the question's words


@dataclass(frozen=True)
class Panel:
    """The maps of one question on one image. The last axis of each array is the image tokens."""

    label: str
    image: Image.Image
    question: str
    reply: str
    prediction: int | None  # parsed from the reply; if None, the maps are for the reply's first token
    count: int | None  # the true count; None for a custom question
    views: list[View]
    on_object: np.ndarray | None
    attention_by_head: np.ndarray  # of the answer position: [layers, heads, tokens]
    attention: np.ndarray  # averaged over the selected layers and heads
    words: list[tuple[str, np.ndarray]]
    relevance: np.ndarray | None  # None if the reply has no count

    def render_map(self, values: np.ndarray) -> np.ndarray:
        """Convert `values`, one per image token, to a map over the image's pixels."""
        scale = min(1, MAX_MAP_SIDE_PIXELS / max(self.image.size))
        return render_pixel_map(self.views, values, round(self.image.height * scale), round(self.image.width * scale))

    def get_maps(self) -> dict[str, np.ndarray]:
        """Return the attention map, the relevance map if there is one, and each word's map, by name."""
        words = {f"word {number}: {word}": values for number, (word, values) in enumerate(self.words, start=1)}
        return {"attention": self.attention} | ({} if self.relevance is None else {"relevance": self.relevance}) | words


@dataclass(frozen=True)
class _Tile:
    title: str
    panel: Panel
    values: np.ndarray | None


@dataclass(frozen=True)
class Explanation:
    """The result of `explain`.

    Attributes:
        model: The model's name.
        panels: One panel for each question and intervention.
        layers: The layers over which attention is averaged.
        heads: The heads over which attention is averaged.
        selection: `layers` and `heads` as they were requested, for titles.
    """

    model: str
    panels: list[Panel]
    layers: list[int]
    heads: list[int]
    selection: str

    def __repr__(self) -> str:
        rows = [
            {
                "": panel.label,
                "true count": format_number(panel.count, digits=0),
                "reply": panel.reply[:30],
                "map": name,
            }
            | {key.replace("_", " "): format_number(value) for key, value in (scores or {}).items()}
            for panel in self.panels
            for name, scores in _compute_agreements(panel).items()
            if name in ANSWER_MAPS
        ]
        return format_table(rows, labels=4)

    def figures(self) -> dict[str, Figure]:
        """Draw the figures, by name: attention and relevance for all panels, and layers and words for each panel."""
        question = self.panels[0].question if len({panel.question for panel in self.panels}) == 1 else ""
        titles = [f"{panel.label}\n{_format_true_count(panel)}reply: {panel.reply.strip()}" for panel in self.panels]
        figures = {
            "attention": _draw_tiles(
                f"{self.model}: attention of the answer position ({self.selection})\n{question}".strip(),
                ATTENTION_UNIT,
                [_Tile(title, panel, panel.attention) for title, panel in zip(titles, self.panels, strict=True)],
            ),
            "relevance": _draw_tiles(
                f"{self.model}: LPV relevance to the count that it gave\n{question}".strip(),
                "relevance per area",
                [_Tile(title, panel, panel.relevance) for title, panel in zip(titles, self.panels, strict=True)],
            ),
        }
        for number, panel in enumerate(self.panels, start=1):
            suffix, reply = f"-{number}" if len(self.panels) > 1 else "", sanitize_text(panel.reply.strip())
            subtitle = f"{panel.label}: {panel.question}\n{_format_true_count(panel)}reply: {reply}"
            title = f"{self.model}: attention of the answer position, by layer\n{subtitle}"
            figures[f"layers{suffix}"] = _draw_tiles(title, ATTENTION_UNIT, self._build_layer_tiles(panel))
            if tiles := [_Tile(f"“{word}”", panel, values) for word, values in panel.words]:
                title = f"{self.model}: attention from each word ({self.selection})\n{subtitle}"
                figures[f"words{suffix}"] = _draw_tiles(title, ATTENTION_UNIT, tiles)
        return figures

    def save(self, out: str | Path, format: str | Sequence[str] = "png") -> list[Path]:
        """Write the figures, arrays.npz and summary.json.

        Args:
            out: The output directory.
            format: The figures' format: png, pdf or svg, or several of them.

        Returns:
            The paths of the files.
        """
        directory = Path(out).expanduser()
        figure_paths = write_files(directory, encode_figure_files(self.figures(), parse_figure_formats(format)))
        arrays: dict[str, Any] = {}
        for number, panel in enumerate(self.panels, start=1):
            maps = panel.get_maps()
            panel_arrays = maps | {"attention_by_head": panel.attention_by_head, "on_object": panel.on_object}
            panel_arrays |= {f"{name} on picture": panel.render_map(maps[name]) for name in ANSWER_MAPS if name in maps}
            arrays |= {f"{number}/{name}": values for name, values in panel_arrays.items() if values is not None}
        np.savez_compressed(directory / "arrays.npz", **arrays)
        (directory / "summary.json").write_text(json.dumps(self.build_summary(), indent=1))
        return [*figure_paths, directory / "arrays.npz", directory / "summary.json"]

    def build_summary(self) -> dict[str, Any]:
        """Return the content of summary.json."""
        panels = [
            {name: getattr(panel, name) for name in ("label", "question", "reply", "prediction", "count")}
            | {"image_share": float(panel.attention.sum()), "agreement": _compute_agreements(panel)}
            for panel in self.panels
        ]
        return {"model": self.model, "layers": self.layers, "heads": self.heads, "panels": panels}

    def _build_layer_tiles(self, panel: Panel) -> list[_Tile]:
        return [
            _Tile(
                f"layer {layers[0]}" if len(layers) == 1 else f"layers {layers[0]}–{layers[-1]}",
                panel,
                panel.attention_by_head[layers][:, self.heads].mean(axis=(0, 1)),
            )
            for layers in np.array_split(self.layers, min(len(self.layers), MAX_LAYER_TILES))
        ]


def _draw_tiles(title: str, unit: str, tiles: list[_Tile]) -> Figure:
    """Draw each tile's map over its image, in a grid with one colour scale."""
    row_count = math.ceil(len(tiles) / MAX_COLUMNS)
    column_count = math.ceil(len(tiles) / row_count)
    aspect = min(1.5, tiles[0].panel.image.height / tiles[0].panel.image.width)
    width = max(5.4, column_count * TILE_WIDTH_INCHES + COLORBAR_WIDTH_INCHES)
    heading = "\n".join(textwrap.fill(sanitize_text(line), int(11 * width), max_lines=3) for line in title.split("\n"))
    tile_height = (width - COLORBAR_WIDTH_INCHES) / column_count * aspect + 1
    height = row_count * tile_height + 0.2 * heading.count("\n") + 0.4
    figure = Figure(figsize=(width, height), dpi=110, layout="constrained")
    figure.suptitle(heading, fontsize=10.5, parse_math=False)
    axes = figure.subplots(row_count, column_count, squeeze=False).ravel()

    pixel_maps = [None if tile.values is None else tile.panel.render_map(tile.values) for tile in tiles]
    max_value = max((float(pixel_map.max()) for pixel_map in pixel_maps if pixel_map is not None), default=0) or 1
    heat_map = None
    for axis, tile, pixel_map in zip(axes, tiles, pixel_maps, strict=False):
        image = tile.panel.image
        extent = (0, image.width, image.height, 0)
        axis.imshow(ImageOps.contain(image, (640, 640)), extent=extent)
        if pixel_map is not None:
            heat_map = axis.imshow(pixel_map, cmap="inferno", alpha=0.72, vmin=0, vmax=max_value, extent=extent)
        tile_title = "\n".join(sanitize_text(line)[:42] for line in tile.title.split("\n"))
        axis.set_title(tile_title, fontsize=9, parse_math=False)
        axis.set_xlabel(_format_caption(tile), fontsize=8)
        axis.set(xticks=[], yticks=[])
    for axis in axes[len(tiles) :]:
        axis.set_visible(False)
    if heat_map:
        figure.colorbar(heat_map, ax=axes.tolist(), label=unit, shrink=0.8, aspect=20 * row_count, pad=0.015)
    return figure


def _format_caption(tile: _Tile) -> str:
    if tile.values is None:
        return "no count in the reply, so no relevance"
    agreement = compute_agreement(tile.values, tile.panel.on_object)
    if agreement is None:
        return ""
    return (
        f"on objects {agreement.mass_on_objects:.0%} (chance {agreement.mass_by_chance:.0%})\n"
        f"IoU {agreement.iou:.2f} (chance {agreement.iou_by_chance:.2f})"
    )


def _format_true_count(panel: Panel) -> str:
    return "" if panel.count is None else f"true count: {panel.count}\n"


def _compute_agreements(panel: Panel) -> dict[str, dict[str, float] | None]:
    agreements = {name: compute_agreement(values, panel.on_object) for name, values in panel.get_maps().items()}
    return {name: asdict(agreement) if agreement else None for name, agreement in agreements.items()}
