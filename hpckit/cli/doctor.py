"""`hpckit doctor`."""

from __future__ import annotations

import click

from hpckit.cli.common import json_option, print_json, say, site_option
from hpckit.engine.state import RunState
from hpckit.model.profile import find_profile
from hpckit.model.units import parse_time
from hpckit.model.where import Where
from hpckit.operations import doctor as checks
from hpckit.views.status import how_far
from hpckit.views.watching import status_line

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


@click.command()
@click.option("--save", is_flag=True, help="Put what was learnt into your site profile.")
@click.option("--timeout", default="30m", metavar="TIME", show_default=True, help="How long the job may queue and run.")
@site_option
@json_option
def doctor(save: bool, timeout: str, site: str | None, as_json: bool) -> int:
    """Check this site with a job of a few seconds on up to three GPUs, and say how to mend what fails.

    Example: hpckit doctor --save
    """
    profile, seconds = find_profile(site), Where("--timeout").parse(parse_time, timeout)
    with status_line() as show:

        def watch(state: RunState) -> None:
            if not state.finished:
                show(f"the test job {how_far(state, 'probe')[1] or 'runs'}")

        found = list(checks.examine(profile, seconds, watch))
    failed = any(check.state == "failed" for check in found)
    learnt = {key: value for check in found for key, value in check.learnt.items()}
    if as_json:
        print_json({"ok": not failed, "checks": [vars(check) for check in found]})
    for check in () if as_json else found:
        click.echo(f"{click.style(check.state.ljust(8), fg=_COLOURS.get(check.state))} {check.name}: {check.message}")
        if check.remedy:
            click.echo(f"{'':9}{check.remedy}")
    if save and learnt:
        say(f"saved {', '.join(learnt)} in {checks.save(profile, learnt)}")
    return int(failed)
