"""`hpckit report`."""

from __future__ import annotations

from pathlib import Path

import click

from hpckit.api.run import open_run
from hpckit.cli.common import json_option, print_json, run_argument, say, site_option
from hpckit.cli.views import coloured
from hpckit.model.units import human_time, plural
from hpckit.operations.report import words
from hpckit.operations.report.figures import report_json
from hpckit.placement import hostlist
from hpckit.views.functions import step_title
from hpckit.views.text import table


@click.command()
@run_argument
@click.option("--html", "page", metavar="FILE", help="Write it as one self-contained page.")
@site_option
@json_option
def report(run: str | None, page: str | None, site: str | None, as_json: bool) -> None:
    """Show where a run's time and GPU-hours went, and what to ask for next time.

    Example: hpckit report wave --html report.html
    """
    state = open_run(run, site=site).glance(as_json=True)
    figures = report_json(state)
    if page:
        from hpckit.operations.report.page import report_page

        Path(page).write_text(report_page(state, figures), encoding="utf-8", errors="replace")
        say(f"wrote {page}")
    if as_json:
        print_json(figures)
    elif not page:
        click.echo(_describe(figures))


def _describe(figures: words.Figures) -> str:
    lines = [
        f"{figures['run']}: {coloured(figures['state'])}",
        table([(f"  {a}", b) for a, b in words.totals(figures)]),
    ]
    for name, step in figures["steps"].items():
        lines += ["", f"{step_title(name, step)}: {coloured(step['state'])}"]
        if not (jobs := step["jobs"]):
            continue
        nodes = hostlist.abridge({node for job in jobs for node in job["nodes"]})
        count = len({job["id"] for job in jobs})  # a group's tasks share one
        lines[-1] += f", {plural(count, 'job')} on {nodes}, queued for up to {human_time(words.queued(step))}"
        rows = [
            (f"  {what}", words.use_and_request(used, asked), "" if share is None or what == "GPUs" else f"{share:.0%}")
            for what, used, asked, share in words.use_against_request(step)
        ]
        lines += [table(rows), f"  {words.storage(step)}", *(f"  warning: {text}" for text in step["warnings"])]
        for task in (task for task in step["training"] if task["interruptions"]):
            which = f"task {task['index']}: " if step["tasks"] > 1 else ""
            lines.append(f"  {which}{words.lost_time(task)}")
        if step["suggested"]:
            lines.append(f"  next time: {words.resources_block(step)}")
    return "\n".join(lines)
