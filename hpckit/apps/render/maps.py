"""Draws the frames of a map. Matplotlib draws the axes and the colour bar once; each frame only fills them in."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from hpckit.apps.render.bricks import Floats
from hpckit.apps.render.selection import Selection
from hpckit.apps.render.sheet import Sheet
from hpckit.apps.render.shooting import Frame
from hpckit.apps.render.transfer import SAMPLE, Summary, colour_map, summarise

Pixels = NDArray[np.uint8]
Span = tuple[float, float]

#: Missing values are hatched in these two greys, since a colour map may hold any one colour.
_HATCH = np.array([[205, 205, 205], [170, 170, 170]], np.uint8)
_MATPLOTLIB = threading.Lock()


@dataclass(frozen=True)
class Map:
    selection: Selection
    sheet: Sheet
    colors: str | tuple[str, ...]
    #: The lengths of the array's chunks along the rows and the columns.
    chunks: tuple[int, ...]
    #: Cells that may be read at once.
    room: int

    def summarise(self, snapshots: Sequence[int]) -> list[Summary | None]:
        """A volume is clearer if its strongest parts saturate; on a map they are what one looks for."""
        found = [summarise(cells.ravel()[:: math.ceil(cells.size / SAMPLE)]) for cells in self._cells(snapshots)]
        return [one and replace(one, amplitude=max(-one.low, one.high)) for one in found]

    def draw(self, frames: Sequence[Frame]) -> Iterator[Pixels]:
        for frame, cells in zip(frames, self._cells([frame.snapshot for frame in frames]), strict=True):
            yield self._picture(cells, frame.span, frame.caption)

    def _cells(self, snapshots: Sequence[int]) -> Floats:
        """Those that some pixel shows, as (snapshot, row, column). The snapshots should lie close together."""
        rows, columns = np.unique(self.sheet.rows.cells), np.unique(self.sheet.columns.cells)
        span = slice(min(snapshots), max(snapshots) + 1)
        room = max(self.room // (span.stop - span.start), 1)
        across = min(int(columns[-1]) + 1, _whole_chunks(room // self.chunks[0], self.chunks[1]))
        down = _whole_chunks(room // across, self.chunks[0])
        cells = np.empty((len(snapshots), len(rows), len(columns)), np.float32)
        for row_part, column_part in itertools.product(_parts(rows, down), _parts(columns, across)):
            wanted = (np.array(snapshots), rows[row_part], columns[column_part])
            tile = self.selection.read(span, tuple(slice(int(some[0]), int(some[-1]) + 1) for some in wanted[1:]))
            cells[:, row_part, column_part] = tile[np.ix_(*(some - some.min() for some in wanted))]
        return cells

    def _picture(self, cells: Floats, span: Span, caption: str) -> Pixels:
        sheet, table = self.sheet, _table(self.colors, span)
        rows, columns = (np.unique(ruler.cells, return_inverse=True)[1] for ruler in (sheet.rows, sheet.columns))
        levels = (cells.astype(np.float64) - span[0]) / (span[1] - span[0])
        entries = np.nan_to_num(levels.clip(0, 1) * (len(table) - 1) + 0.5).astype(np.intp)
        face = table[entries][rows][:, columns]
        missing = np.isnan(cells)[rows][:, columns]
        face[missing] = _hatch(*missing.shape)[missing]
        with _MATPLOTLIB:
            pixels = _surround(sheet, self.colors, span).copy()
        pixels[sheet.top : sheet.top + len(rows), sheet.left : sheet.left + len(columns)] = face
        if not sheet.letter:
            return pixels
        return _captioned(pixels, sheet, caption, bool(missing.any()))


def _whole_chunks(length: int, chunk: int) -> int:
    """As many whole chunks as fit in `length`, or else a part of one."""
    return length // chunk * chunk or max(length, 1)


def _parts(indices: NDArray[np.intp], step: int) -> Iterator[slice]:
    """The stretches of the sorted `indices` that lie within one tile of `step` cells."""
    starts = np.unique(indices // step, return_index=True)[1].tolist()
    return itertools.starmap(slice, itertools.pairwise([*starts, len(indices)]))


@lru_cache(8)
def _table(colors: str | tuple[str, ...], span: Span) -> Pixels:
    signed = span[0] == -span[1]
    if colors == "auto" and signed:
        colors = "RdBu_r"  # the volumes' own is made for a dark ground
    return (colour_map(colors, signed) * 255 + 0.5).astype(np.uint8)


@lru_cache(4)
def _hatch(height: int, width: int) -> Pixels:
    return np.asarray(_HATCH[(np.add.outer(np.arange(height), np.arange(width)) % 8 < 2).astype(np.intp)])


@lru_cache(4)
def _surround(sheet: Sheet, colors: str | tuple[str, ...], span: Span) -> Pixels:
    """The picture without the map and its caption."""
    if not sheet.letter:
        return np.full((sheet.height, sheet.width, 3), 255, np.uint8)
    letter, down, across = sheet.letter, len(sheet.rows.cells), len(sheet.columns.cells)

    def box(left: float, top: float, width: float, height: float) -> tuple[float, float, float, float]:
        return left / sheet.width, 1 - (top + height) / sheet.height, width / sheet.width, height / sheet.height

    settings = {"font.size": letter, "text.parse_math": False, "axes.formatter.limits": (-4, 6)}
    with matplotlib.style.context(["default", settings]):
        # At 72 dots an inch, a point is a pixel. The picture is cut from a figure that rounding cannot make too small.
        figure = Figure(((sheet.width + 1e-6) / 72, (sheet.height + 1e-6) / 72), dpi=72)
        axes = figure.add_axes(box(sheet.left, sheet.top, across, down), xlim=(0, 1), ylim=(1, 0))
        for axis, ruler in ((axes.yaxis, sheet.rows), (axes.xaxis, sheet.columns)):
            axis.set_ticks([place for place, _ in ruler.ticks], [text for _, text in ruler.ticks])
            axis.set_label_text(ruler.label)
        axes.spines[:].set_position(("outward", 1))
        length = min(max(down, 12 * letter), sheet.height - 9 * letter)
        bar = figure.add_axes(box(sheet.left + across + 1.2 * letter, sheet.top + (down - length) / 2, letter, length))
        shades = ScalarMappable(Normalize(*span), ListedColormap(_table(colors, span) / 255))
        figure.colorbar(shades, bar, extend="both", label=sheet.quantity)
        canvas: Any = FigureCanvasAgg(figure)
        canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def _captioned(pixels: Pixels, sheet: Sheet, caption: str, has_missing: bool) -> Pixels:
    image, letter = Image.fromarray(pixels), sheet.letter
    pen = ImageDraw.Draw(image)

    def write(text: str, place: tuple[float, float], anchor: str, size: float) -> None:
        font = ImageFont.truetype(_font_file(), size)
        length, room = pen.textlength(text, font), sheet.width - 2 * letter
        if length > room:
            font = font.font_variant(size=max(size * room / length, 1))
        pen.text(place, text, "black", font, anchor)

    write(" ".join(sheet.title.split())[:120], (letter, 1.2 * letter), "lm", 1.1 * letter)
    write(caption, (letter, 2.7 * letter), "lm", letter)
    foot = sheet.height - letter
    write(sheet.scale.remark, (sheet.width - letter, foot), "rm", 0.9 * letter)
    if has_missing:
        side = math.ceil(letter)
        image.paste(Image.fromarray(_hatch(side, 2 * side)), (side, round(foot - side / 2)))
        write("missing", (3.4 * side, foot), "lm", 0.9 * letter)
    return np.asarray(image)


@lru_cache(1)
def _font_file() -> str:
    return str(font_manager.findfont("DejaVu Sans"))
