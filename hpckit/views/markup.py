"""Builds HTML in which a user's text stays text: anything that is not `Html` is escaped.

Styles are inline and colours are translucent, so that a view suits a light or a dark notebook.
"""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

#: A table shows this many rows.
MAX_ROWS = 40
COLOURS = {
    **dict.fromkeys(("succeeded", "complete"), "#2e9e5b"),
    **dict.fromkeys(("failed", "damaged"), "#d9453d"),
    **dict.fromkeys(("blocked", "cancelled", "paused"), "#c98a16"),
    "running": "#2f80d8",
}
GREY = "#858b94"
_CELL = "text-align:left;padding:3px 14px 3px 0;vertical-align:top;background:none;border:0"


class Html(str):
    __slots__ = ()


def join(*parts: object, separator: str = "") -> Html:
    return Html(separator.join(part if isinstance(part, Html) else html.escape(str(part)) for part in parts))


def tag(name: str, *children: object, **attributes: object) -> Html:
    """An underscore in an attribute's name stands for a dash."""
    named = ((key.rstrip("_").replace("_", "-"), html.escape(str(value))) for key, value in attributes.items())
    opening = "".join(f' {key}="{value}"' for key, value in named)
    return Html(f"<{name}{opening}>{join(*children)}</{name}>")


def card(title: str, state: str, *body: object) -> Html:
    heading = tag("div", tag("b", title), " ", badge(state), style="font-size:1.1em;margin-bottom:6px")
    frame = "border:1px solid #8884;border-radius:8px;padding:10px 14px;max-width:980px;overflow-x:auto"
    return tag("div", heading, *body, style=f"{frame};font:13px/1.45 system-ui,sans-serif")


def badge(state: str) -> Html:
    colour = COLOURS.get(state, GREY)
    style = f"color:{colour};background:{colour}22;border-radius:9px;padding:1px 8px;font-size:12px;white-space:nowrap"
    return tag("span", state, style=style) if state else Html()


def table(header: Sequence[str], rows: Sequence[Sequence[object]], limit: int = MAX_ROWS) -> Html:
    def row(kind: str, cells: Iterable[object], style: str) -> Html:
        return tag("tr", *(tag(kind, cell, style=_CELL) for cell in cells), style=f"background:none;{style}")

    lines = [row("th", header, "opacity:.6")] if header else []
    lines += (row("td", cells, "border-top:1px solid #8882" * bool(header)) for cells in rows[:limit])
    more = note(f"and {len(rows) - limit:,} more") if len(rows) > limit else ""
    return join(tag("table", *lines, style="border-collapse:collapse;margin:4px 0;font-size:13px"), more)


def facts(rows: Iterable[tuple[str, object]]) -> Html:
    return table((), [(tag("span", name, style="opacity:.6"), value) for name, value in rows])


def bar(parts: Iterable[tuple[float, str]], width: int = 140) -> Html:
    """`parts` are shares of the whole, each with its colour."""
    pieces = (tag("span", style=f"width:{min(share, 1):.1%};background:{colour}") for share, colour in parts if share)
    style = f"display:inline-flex;width:{width}px;height:9px;border-radius:5px;overflow:hidden;background:#8883"
    return tag("span", *pieces, style=style)


def note(text: object) -> Html:
    return tag("div", text, style="opacity:.7")


def code(text: str) -> Html:
    return tag("code", text, style="user-select:all;font-size:12px")


def block(text: str) -> Html:
    return tag("pre", text, style="margin:4px 0;padding:6px 8px;background:#8881;font-size:12px;white-space:pre-wrap")


def link(url: str, text: str) -> Html:
    return tag("a", text, href=url, target="_blank", rel="noopener", style=f"color:{COLOURS['running']}")
