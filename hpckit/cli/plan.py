"""`hpckit plan`."""

from __future__ import annotations

from typing import Any

import click

from hpckit.api import submit
from hpckit.cli.common import json_option, print_json, workflow_options


@click.command()
@workflow_options
@click.option("--scripts", is_flag=True, help="Print the job scripts too.")
@json_option
def plan(file: str, scripts: bool, as_json: bool, **options: Any) -> None:
    """Check a workflow, and show what submit would do.

    Example: hpckit plan wave.yaml -p gpus=8 --scripts
    """
    prepared = submit.plan(file, **options)
    if as_json:
        print_json(prepared.to_json())
    else:
        click.echo("\n\n".join([str(prepared), *(script.rstrip() for script in prepared.scripts() if scripts)]))
