"""`hpckit init`."""

from __future__ import annotations

from pathlib import Path

import click

from hpckit.cli.common import json_option, print_json, say
from hpckit.model.errors import InputError, suggest

EXAMPLES = Path(__file__).parent.parent / "examples"
KNOWN = {file.stem: file for file in sorted(EXAMPLES.iterdir()) if file.suffix in (".yaml", ".ipynb")}
HELP = f"""Write a working example here: {", ".join(KNOWN)}. The default is wave.

Example: hpckit init sweep
"""


@click.command(help=HELP)
@click.argument("example", default="wave")
@json_option
def init(example: str, as_json: bool) -> None:
    if (name := Path(example).stem) not in KNOWN:
        raise InputError(f"there is no example '{example}'", suggest(name, KNOWN))
    sources = [KNOWN[name], *sorted(EXAMPLES.glob(f"{name}_*.*"))]
    contents = {Path.cwd() / source.name: source.read_bytes() for source in sources}
    for target, content in contents.items():
        if target.exists() and target.read_bytes() != content:
            raise InputError("this file exists, and is not the example", "Move it, or use another folder.", str(target))
    for target, content in contents.items():
        target.write_bytes(content)
    if as_json:
        print_json({"files": [str(target) for target in contents]})
    step = f"hpckit submit {name}.yaml --wait" if KNOWN[name].suffix == ".yaml" else "open it in Jupyter"
    say(f"wrote {', '.join(target.name for target in contents)}; next: {step}")
