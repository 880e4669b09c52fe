"""`hpckit doctor`."""

from __future__ import annotations

import json
from pathlib import Path

import click

from hpckit.cli.common import json_option, print_json, say, site_option
from hpckit.engine.state import RunState
from hpckit.model.profile import find_profile
from hpckit.model.units import parse_time
from hpckit.model.where import Where
from hpckit.operations import doctor as checks
from hpckit.operations.site_report import site_report
from hpckit.views.status import how_far
from hpckit.views.watching import status_line

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


@click.command()
@click.option("--save", is_flag=True, help="Put what was learnt into your site profile.")
@click.option("--timeout", default="30m", metavar="TIME", show_default=True, help="How long the job may queue and run.")
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Write what was found as JSON with no names or secrets in it, for a bug report.",
)
@site_option
@json_option
def doctor(save: bool, timeout: str, report: Path | None, site: str | None, as_json: bool) -> int:
    """Learn what this site wants of a job, check it with one of a few seconds, and say how to mend what fails.

    Example: hpckit doctor --save
    """
    profile, seconds = find_profile(site), Where("--timeout").parse(parse_time, timeout)
    with status_line() as show:

        def watch(state: RunState) -> None:
            if not state.finished:
                show(f"the test job {how_far(state, 'probe')[1] or 'runs'}")

        examination = checks.Examination(profile)
        found = list(examination.checks(seconds, watch))
    if report:
        outcomes = {check.name: (check.state, list(check.learnt)) for check in found}
        report.write_text(json.dumps(site_report(examination.site, examination.profile, outcomes), indent=2) + "\n")
    learnt = {key: value for check in found for key, value in check.learnt.items()}
    saved = checks.save(profile, learnt) if save and learnt else None
    if saved:
        found = [checks.mended(check) for check in found]
    failed = any(check.state == "failed" for check in found)
    if as_json:
        print_json({"ok": not failed, "checks": [vars(check) for check in found]})
    for check in () if as_json else found:
        click.echo(f"{click.style(check.state.ljust(8), fg=_COLOURS.get(check.state))} {check.name}: {check.message}")
        if check.remedy:
            click.echo(f"{'':9}{check.remedy}")
    if saved:
        say(f"saved {', '.join(learnt)} in {saved}")
    return int(failed)
