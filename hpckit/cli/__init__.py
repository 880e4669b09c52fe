"""The `hpckit` command. Each verb is a module of this package, and is imported only when it is used."""

from __future__ import annotations

import gc
import importlib
import os
import sys

import click

from hpckit.model import VERSION
from hpckit.model.errors import HpckitError

VERBS = (
    *("init", "plan", "submit", "status", "wait", "logs", "retry", "cancel", "report", "runs", "clean"),
    *("show", "results", "debug"),
    *("schedule", "tick", "metrics"),
    *("script", "topology", "cluster", "site", "stage", "verify", "export", "render"),
    *("doctor", "schema", "completion"),
)
#: New objects between two collections. Imports make many that are no garbage, and Python's default is for a few.
_YOUNG_OBJECTS = 50_000


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in VERBS:
            return None
        command: click.Command = getattr(importlib.import_module(f"hpckit.cli.{cmd_name}"), cmd_name)
        return command


@click.group(cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(VERSION, prog_name="hpckit")
def cli() -> None:
    """Workflows for Slurm GPU clusters.

    Start with `hpckit init && hpckit submit wave.yaml --wait`.

    Exit codes: 0 done, 1 the work failed, 2 bad input, 75 Slurm is unreachable for now.
    """


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # cron's locale may not have a path's letters
    gc.set_threshold(_YOUNG_OBJECTS)
    try:
        code = cli(prog_name="hpckit", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        code = error.exit_code
    except (click.Abort, KeyboardInterrupt):
        code = 130
    except HpckitError as error:
        click.echo(f"error: {error}", err=True)
        code = error.exit_code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 141
    except OSError as error:
        click.echo(f"error: {error}\n  Check the path, its permissions and your quota.", err=True)
        code = 1
    gc.freeze()  # spares the collections that Python makes as it exits
    sys.exit(code or 0)
