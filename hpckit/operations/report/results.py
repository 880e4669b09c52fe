"""What a run found, for its report: the table of values, and the pictures that it published."""

from __future__ import annotations

import base64
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpckit.engine.publishing import publications
from hpckit.engine.state import RunState
from hpckit.model.numbers import Spelled
from hpckit.model.units import MIB, plural
from hpckit.operations.report.charts import cut
from hpckit.records.attempt import VALUE_FILE
from hpckit.records.files import DamagedRecordError
from hpckit.records.tasks import FOLD_ABOVE
from hpckit.views import markup
from hpckit.views.markup import Html, tag
from hpckit.views.results import cell_text, results_table, steps_with_values
from hpckit.views.text import printable
from hpckit.views.unfolding import each_value

MAX_COLUMNS = 30
MAX_CELL = 60
#: The page holds this many published pictures, and this many bytes of them.
MAX_PICTURES = 48
MAX_BYTES = 20 * MIB
#: An SVG in an <img> runs no script and loads nothing.
_TYPES = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".gif": "gif", ".webp": "webp", ".svg": "svg+xml"}


def results_section(state: RunState) -> list[Html]:
    tables = [part for step in steps_with_values(state) for part in _table(state, step)]
    return [tag("h2", "Results"), *tables] if tables else []


def published_section(state: RunState) -> list[Html]:
    """The pictures are read from the results, since the user may have changed a published copy."""
    figures: list[Html] = []
    room, left_out = MAX_BYTES, 0
    for file, name, step in _pictures(state):
        size = file.stat().st_size
        if len(figures) == MAX_PICTURES or size > room:
            left_out += 1
            continue
        room -= size
        figures.append(tag("figure", image(file), tag("figcaption", name, markup.note(step))))
    if not figures and not left_out:
        return []
    parts = [tag("h2", "Published"), tag("div", *figures, class_="figures")]
    if left_out:
        parts.append(markup.note(f"and {plural(left_out, 'picture')} that the page has no room for"))
    return parts


def image(file: Path) -> Html:
    source = f"data:image/{_TYPES[file.suffix.lower()]};base64,{base64.b64encode(file.read_bytes()).decode()}"
    return Html(tag("img", src=source, alt=file.name, style="max-width:100%").removesuffix("</img>"))


def _table(state: RunState, step: str) -> list[Html]:
    if not _has_values(state, step):
        return []
    try:
        with results_table(state, step, limit=FOLD_ABOVE) as table:
            columns = table.columns[1 : MAX_COLUMNS + 1]
            shown = itertools.islice(table.mappings(), markup.MAX_ROWS)
            rows = [[_cell(column, row[column]) for column in columns] for row in shown]
    except DamagedRecordError as error:
        return [tag("h3", step), markup.note(f"{error.place}: {error.cause}")]
    parts = [tag("h3", step), tag("div", markup.table(columns, rows), class_="wide")]
    left_out = len(state.plan.steps[step].tasks) - len(rows)
    if left_out:
        parts.append(markup.note(f"and {left_out:,} more"))
    if left_out or len(columns) < len(table.columns) - 1:
        parts.append(markup.note(markup.join(markup.code(f"hpckit results {state.run.name} {step}"), " has it all")))
    return [tag("section", *parts)]


def _has_values(state: RunState, step: str) -> bool:
    """Of a folded step, the first successes speak for all."""
    done = [task for task in state.tasks[step] if task.success]
    if any(task.success and VALUE_FILE in task.success.outputs for task in done):
        return True
    values = itertools.islice(each_value(state, done), max(FOLD_ABOVE, len(done)))
    return any(value is not None for _, _, value in values)


def _cell(column: str, cell: Any) -> str:
    if column == "state":
        return markup.badge(cell)
    if isinstance(cell, float) and not isinstance(cell, Spelled):
        return tag("span", f"{cell:.6g}", title=repr(cell))
    return cut(printable(cell_text(cell)), MAX_CELL)


def _pictures(state: RunState) -> Iterator[tuple[Path, str, str]]:
    """Each with the path that it was published to, and its step."""
    missing = {own.name for own in (*state.unpublished, *state.refused)}
    for publication in publications(state):
        if publication.name in missing:
            continue
        source, target = Path(publication.source), Path(publication.target)
        if target.is_relative_to(state.plan.directory):
            target = target.relative_to(state.plan.directory)
        for file in sorted(source.rglob("*")) if source.is_dir() else [source]:
            if file.suffix.lower() in _TYPES and file.is_file():
                yield file, os.path.normpath(target / file.relative_to(source)), publication.step
