"""`hpckit schedule`."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

import click

from hpckit.cli.common import json_option, param_option, print_json, say, site_option
from hpckit.cli.views import coloured
from hpckit.model.errors import HpckitError
from hpckit.model.units import parse_time
from hpckit.model.where import Where
from hpckit.operations.schedules import manage
from hpckit.operations.schedules.records import Policy, all_schedules
from hpckit.views.text import table


@click.group()
def schedule() -> None:
    """Run a workflow at set times, through cron or scrontab.

    Example: hpckit schedule add nightly.yaml --cron "0 2 * * *"
    """


@schedule.command()
@click.argument("file")
@click.option("--cron", required=True, metavar="EXPRESSION", help="When, in cron's five fields.")
@param_option
@click.option("--name", help="By default the workflow's.")
@click.option("--timezone", "--tz", metavar="ZONE", help="Such as Europe/Rome; by default this host's.")
@click.option("--via", type=click.Choice(["cron", "scrontab", "none"]), help="With none, you run `hpckit tick`.")
@click.option("--overlap", default="skip", help="If a run is still under way: skip, queue or replace.")
@click.option("--missed", default="latest", help="Of times that were missed, run: latest, all or none.")
@click.option("--if-changed", is_flag=True, help="Only when the workflow's inputs have changed or arrived.")
@click.option("--watch", multiple=True, metavar="PATH", help="The same, for this file, folder or glob.")
@click.option("--keep", type=click.IntRange(1), metavar="N", help="Delete all but the last N runs.")
@click.option("--max-gpu-hours", type=click.FloatRange(0), metavar="HOURS", help="Start no run that could pass this.")
@click.option("--per", default="30d", metavar="TIME", show_default=True, help="The time that the cap covers.")
@click.option("--pause-after", type=click.IntRange(0), default=3, metavar="N", help="Failures in a row; 3 by default.")
@click.option("--notify-on", default="failure,recovery", show_default=True, help="Of failure, recovery and success.")
@click.option("--notify-command", metavar="COMMAND", help="Gets the notice as JSON, and as HPCKIT_* variables.")
@click.option("--notify-mail", metavar="ADDRESS", help="Gets the notice through this host's mail.")
@click.option("--notify-webhook", metavar="URL|FILE", help="Gets the notice as JSON. Keep a secret URL in a file.")
@click.option("--metrics", metavar="FILE", help="Write Prometheus metrics there at each tick.")
@click.option("--env", multiple=True, metavar="NAME", help="Keep this variable's value for the runs.")
@click.option("--local", is_flag=True, help="Use this machine, not Slurm.")
@site_option
@json_option
def add(file: str, as_json: bool, **options: Any) -> None:
    """Check a workflow and schedule it. Adding it again changes its schedule.

    Example: hpckit schedule add nightly.yaml --cron "0 2 * * *" --keep 7 --notify-mail me@example.org
    """
    options["per"] = Where("--per").parse(parse_time, options["per"])
    options["notify_on"] = tuple(options["notify_on"].split(","))
    policy = Policy(**{field.name: options.pop(field.name) for field in fields(Policy)})
    added = manage.describe_schedule(manage.add_schedule(file, policy=policy, **options))
    if as_json:
        print_json(added)
        return
    say(
        f"{added['name']}: scheduled through {added['via']} on {added['host']}; its next times, in {added['timezone']}:"
    )
    click.echo("\n".join(added["next"]))
    if added["message"]:
        say(f"note: {added['message']}; see `hpckit schedule resume`")


@schedule.command("list")
@json_option
def list_schedules(as_json: bool) -> None:
    """Show each schedule's last result and next time, and whether it has stopped.

    Example: hpckit schedule list
    """
    found = []
    for folder in all_schedules():
        try:
            found.append(described := manage.describe_schedule(folder))
            problems = manage.raise_alarm(folder, described)
        except HpckitError as error:
            problems = [error]  # one damaged schedule must not hide the others
        for problem in problems:
            say(f"warning: {problem}")
    if as_json:
        print_json(found)
    elif found:
        rows = [
            (
                own["name"],
                coloured(own["state"]),
                own["cron"],
                _last(own["last_run"]),
                _short(own["next"][0]),
                own["host"],
            )
            for own in found
        ]
        click.echo(table([("NAME", "STATE", "CRON", "LAST", "NEXT", "HOST"), *rows]))
        for own in found:
            dues = (
                f"{_last(due)}: {due['message']}" for due in (own["last_run"], own["last"]) if due and due["message"]
            )
            for message in dict.fromkeys(filter(None, (own["message"], *dues))):
                click.echo(f"{own['name']}: {message}")
    else:
        say("there is no schedule")


@schedule.command()
@click.argument("name")
def remove(name: str) -> None:
    """Remove a schedule and its entry. Its runs are kept.

    Example: hpckit schedule remove nightly
    """
    say("; ".join(filter(None, (f"{name}: removed", manage.remove_schedule(name)))))


@schedule.command()
@click.argument("name")
def pause(name: str) -> None:
    """Start no more runs until resume.

    Example: hpckit schedule pause nightly
    """
    manage.set_paused(name, True)


@schedule.command()
@click.argument("name")
def resume(name: str) -> None:
    """Go on after a pause, or after Slurm has disabled the entry.

    Example: hpckit schedule resume nightly
    """
    manage.set_paused(name, False)


def _last(last: dict[str, Any] | None) -> str:
    return f"{coloured(last['state'])} {_short(last['due'])}" if last else "none yet"


def _short(moment: str) -> str:
    return moment[:16].replace("T", " ")
