"""`hpckit schema`."""

from __future__ import annotations

import json

import click

from hpckit.model.schema import workflow_schema


@click.command()
def schema() -> None:
    """Print the JSON Schema of a workflow file, for an editor.

    Example: hpckit schema > workflow.schema.json
    """
    click.echo(json.dumps(workflow_schema(), indent=1))
