"""The manual's examples run, and its references match the product.

`HPCKIT_REWRITE_DOCS=1 pytest tests/test_docs.py` writes the command reference again.
"""

import json
import os
import re
from dataclasses import fields

import click
import jsonschema
import pytest

import hpckit
from hpckit.cli import cli
from hpckit.model.profile import SHIPPED, find_profile, read_profile
from hpckit.model.schema import workflow_schema
from hpckit.model.yamlfile import read_yaml
from tests.harness import REPOSITORY

PAGES = {page.name: page.read_text() for page in (REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md")))}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


def commands(command=cli, path="hpckit"):
    context = click.Context(command)
    for name in command.list_commands(context):
        found = command.get_command(context, name)
        yield from commands(found, f"{path} {name}") if isinstance(found, click.Group) else [(f"{path} {name}", found)]


def test_the_command_reference_is_the_help_and_every_verb_has_an_example():
    text = "# Commands\n\nThis page is each command's `--help`. Data goes to stdout, and talk to stderr.\n"
    for path, command in commands():
        assert f"Example: {path}" in command.help or f"$({path}" in command.help
        shown = command.get_help(click.Context(command, info_name=path, terminal_width=116, help_option_names=[]))
        text += f"\n## {path}\n\n```text\n{shown}\n```\n"
    if os.environ.get("HPCKIT_REWRITE_DOCS"):
        (REPOSITORY / "docs/reference/commands.md").write_text(text)
    assert (REPOSITORY / "docs/reference/commands.md").read_text() == text


def test_every_key_and_name_is_documented_and_every_link_leads_somewhere():
    manual = "".join(PAGES.values())
    keys = [field.name for model in (hpckit.Step, hpckit.Resources, hpckit.Profile) for field in fields(model)]
    assert [
        key for key in {*keys, *hpckit.__all__} - {"file", "allocation"} if not re.search(rf"[`.]{key}\b", manual)
    ] == []
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            assert (REPOSITORY / ("docs" * (page != "README.md")) / target).exists(), (page, target)
            headings = re.findall(r"^#+ (.*)", PAGES.get(os.path.basename(target) or page, ""), re.MULTILINE)
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, anchor)


def test_every_workflow_and_profile_shown_or_shipped_loads_and_meets_the_schema(tmp_path):
    shown = [block for page in PAGES for block in blocks(page, "yaml")]
    for text in shown:
        if named := re.match(r"# (\S+\.yaml)\n", text):  # another example uses it
            (tmp_path / named[1]).parent.mkdir(exist_ok=True)
            (tmp_path / named[1]).write_text(text)
    for text in (*shown, *(file.read_text() for file in REPOSITORY.glob("workflows/*.yaml"))):
        (file := tmp_path / "flow.yaml").write_text(text)
        if "steps:" in text:
            assert hpckit.load(file).steps
            jsonschema.validate(read_yaml(file)[0], workflow_schema())
        else:
            assert read_profile(file).file
    for file in SHIPPED.iterdir():
        assert find_profile(file.stem).name == file.stem and "NOT TRIED" in file.read_text()


@pytest.mark.parametrize(
    "step",
    [{}, {"run": "a", "call": "b"}, {"run": "a", "launch": "mpi"}, {"run": "a", "resources": {"gpu": 1}}],
    ids=json.dumps,
)
def test_the_schema_refuses_what_hpckit_does(step):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"steps": {"a": step}}, workflow_schema())


def test_completion_offers_verbs_and_runs(local):
    local.finish("steps: {a: {run: 'true'}}")
    complete = 'COMP_WORDS=({}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); COMPREPLY=(); _hpckit_completion hpckit; echo "${{COMPREPLY[@]}}"'
    asked = (complete.format(words) for words in ("hpckit su", "hpckit status fl"))
    assert local.sh("; ".join(['eval "$(hpckit completion bash)"', *asked])).stdout == "submit\nflow.default\n"


@pytest.mark.parametrize("page", ["switching.md", "schedules.md", "workflows.md", "clusters.md", "placement.md"])
def test_a_page_s_examples_run_on_the_mini_cluster(mini, page):
    lines = [line[2:] for block in blocks(page, "console") for line in block.splitlines() if line.startswith("$ ")]
    assert lines or blocks(page, "python")
    mini.sh("\n".join(["set -e", *lines]))
    for program in blocks(page, "python"):
        mini.sh("python -", stdin=program.encode())


def test_the_programs_on_the_page_of_stores_run(local):
    local.sh("python -", stdin="".join(blocks("stores.md", "python")).encode())
    for store in ("ones.zarr", "run.zarr"):
        assert local.json("verify", store)["ok"]


@pytest.mark.slow
def test_the_readme_s_workflow_makes_its_movies(mini):
    mini.sh("python -c \"import numpy; numpy.save('vp', numpy.full((8, 8, 8), 2000.0))\"")
    (flow,) = blocks("README.md", "yaml")
    status = mini.finish(flow.replace("[128, 256]", "[32, 40]"), "-p", "model=vp.npy")
    assert [mini.exists(task["outputs"]["movie"]) for task in status["steps"]["render"]["tasks"]] == [True, True]
