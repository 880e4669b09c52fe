"""`hpckit plan`."""

from __future__ import annotations

from typing import Any

import click

from hpckit.api import submit
from hpckit.cli.common import json_option, print_json, workflow_options
from hpckit.model.errors import InputError


@click.command()
@workflow_options
@click.option("--scripts", is_flag=True, help="Print the job scripts too.")
@click.option("--graph", is_flag=True, help="Print only the steps, as a Mermaid flowchart.")
@json_option
def plan(file: str, scripts: bool, graph: bool, as_json: bool, **options: Any) -> None:
    """Check a workflow, and show what submit would do.

    Example: hpckit plan wave.yaml -p gpus=8 --scripts
    """
    if graph and (scripts or as_json):
        raise InputError("the graph is printed alone", "Leave out --scripts and --json.", "--graph")
    prepared = submit.plan(file, **options)
    if graph:
        click.echo(prepared.graph())
    elif as_json:
        print_json(prepared.to_json())
    else:
        click.echo("\n\n".join([str(prepared), *(script.rstrip() for script in prepared.scripts() if scripts)]))
