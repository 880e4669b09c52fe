"""The steps and what joins them, as SVG."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from hpckit.operations.report.charts import cut, label, svg
from hpckit.operations.report.words import Figures
from hpckit.views.graph import Arrow, Node, Tie
from hpckit.views.markup import COLOURS, GREY, Html, tag

#: A box's size, and the distances between columns, rows and lanes.
BOX_WIDTH, BOX_HEIGHT = 176, 60
COLUMN, ROW, LANE = 256, 92, 14
#: Above the first row there is room for a loop.
TOP = 26

#: A box by its step's name, or by (step, column) the lane in which that step's arrows pass a column.
Slot = str | tuple[str, int]
Point = tuple[int, int]


def step_graph(nodes: Sequence[Node], steps: Figures) -> Html:
    """Columns by depth. A graph that is wider than the page scrolls."""
    if not nodes:
        return Html()
    corners = _lay_out(nodes)
    arrows = [part for node in nodes for arrow in node.arrows for part in _arrow(arrow, node.name, corners)]
    boxes = [part for node in nodes for part in _box(node, steps[node.name]["state"], corners[node.name])]
    width = max(x for x, _ in corners.values()) + BOX_WIDTH + 6
    height = max(y + BOX_HEIGHT if isinstance(slot, str) else y for slot, (_, y) in corners.items()) + 6
    drawing = svg(width, height, "The steps and their order", *arrows, *boxes)
    return tag("div", tag("div", drawing, style=f"min-width:{width * 0.7:.0f}px"), class_="wide")


def _lay_out(nodes: Sequence[Node]) -> dict[Slot, Point]:
    """An arrow that skips a column has a lane there, so that it passes behind no box."""
    columns: dict[Slot, int] = {}
    for node in nodes:
        columns[node.name] = max((columns[arrow.parent] + 1 for arrow in node.arrows), default=0)
    for node in nodes:
        for arrow in node.arrows:
            for column in range(columns[arrow.parent] + 1, columns[node.name]):
                columns[arrow.parent, column] = column
    filled: Counter[int] = Counter()
    corners = {}
    for slot, column in columns.items():
        corners[slot] = 2 + column * COLUMN, TOP + filled[column]
        filled[column] += ROW if isinstance(slot, str) else LANE
    return corners


def _arrow(arrow: Arrow, child: str, corners: dict[Slot, Point]) -> list[Html]:
    (x, y), (end_x, end_y) = corners[arrow.parent], corners[child]
    x, y, end_y = x + BOX_WIDTH, y + BOX_HEIGHT // 2, end_y + BOX_HEIGHT // 2
    path = f"M{x},{y}"
    for column in range(x // COLUMN + 1, end_x // COLUMN):
        lane_x, lane_y = corners[arrow.parent, column]
        path += f"{_curve(x, y, lane_x, lane_y)} h{BOX_WIDTH}"
        x, y = lane_x + BOX_WIDTH, lane_y
    dashes = "none" if arrow.tie is Tie.RESULTS else "4 3"
    parts = [
        tag("path", d=path + _curve(x, y, end_x, end_y), fill="none", stroke=GREY, stroke_dasharray=dashes),
        tag("path", d=f"M{end_x},{end_y} l-6,-4 v8 z", fill=GREY),
    ]
    if arrow.label:
        halo = {"stroke": "Canvas", "stroke_width": 3, "paint_order": "stroke"}
        parts.append(
            label(arrow.label, (x + end_x) / 2, (y + end_y) / 2 - 6, font_size=10, text_anchor="middle", **halo)
        )
    return parts


def _curve(x: int, y: int, end_x: int, end_y: int) -> str:
    middle = (x + end_x) // 2
    return f" C{middle},{y} {middle},{end_y} {end_x},{end_y}"


def _box(node: Node, state: str, corner: Point) -> list[Html]:
    (x, y), colour = corner, COLOURS.get(state, GREY)
    frame = {"x": x, "y": y, "width": BOX_WIDTH, "height": BOX_HEIGHT, "rx": 7}
    lines = [line for line in (f"{node.size}, {state}", node.condition) if line]
    top = y + 26 - 7 * (len(lines) - 1)
    parts = [
        tag("title", "\n".join(filter(None, (node.name, *lines, node.loop)))),
        tag("rect", **frame, fill=f"{colour}1c", stroke=colour, stroke_dasharray="5 3" if node.is_late else "none"),
        label(cut(node.name, 19), x + 10, top, font_weight=600),
    ]
    for number, line in enumerate(lines, 1):
        parts.append(label(cut(line, 26), x + 10, top + 15 * number, font_size=11, opacity=0.7))
    if node.loop:
        parts += [
            tag("path", d=f"M{x + 26},{y} c0,-18 -16,-18 -16,0 l-3,-6 m3,6 l4,-5", fill="none", stroke=GREY),
            label(cut(node.loop, 34), x + 32, y - 6, font_size=10),
        ]
    return [tag("g", *parts)]
