"""The reference matches the product, and its examples run. test_guides.py has the tutorial and the how-to pages.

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
from hpckit.records.attempt import Reason
from tests.harness import REPOSITORY
from tests.manual import DOCS, PAGES, blocks, transcript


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


@pytest.mark.parametrize(
    ("model", "page"), [(hpckit.Step, "workflows"), (hpckit.Resources, "workflows"), (hpckit.Profile, "sites")]
)
def test_every_key_is_on_its_page(model, page):
    text = (DOCS / f"reference/{page}.md").read_text()
    keys = {field.name.rstrip("_") for field in fields(model)} - {"file", "allocation"}
    assert [key for key in keys if f"`{key}`" not in text] == []


def test_every_reason_of_a_failure_is_listed():
    text = (DOCS / "reference/output.md").read_text()
    assert [reason for reason in Reason if reason and f"`{reason}`" not in text] == []


def test_a_rank_has_the_variables_that_the_manual_promises(mini):
    page = (DOCS / "reference/environment.md").read_text()
    always = re.sub(r"## Where it applies.*(?=## Ranks)", "", page, flags=re.DOTALL)
    promised = re.findall(r"`([A-Z_]+)`", "".join(re.findall(r"^\|.*", always, re.MULTILINE)))
    mini.finish("steps: {a: {run: 'env > variables$RANK', launch: ranks, resources: {processes: 2}}}")
    assert len(promised) > 20
    assert set(promised) - {line.partition("=")[0] for line in mini.lines("variables1")} == set()


def anchors(page):
    """Those that a git host gives the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_every_link_leads_somewhere_on_a_git_host(page):
    broken = []
    for link in re.findall(r"(?:\]\(|src=\")(?!http)([^)\"]+)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_every_page_that_the_code_names_exists():
    sources = [REPOSITORY / "Makefile", *REPOSITORY.glob("hpckit/**/*.py"), *REPOSITORY.glob("workflows/*.*")]
    named = {path for source in sources for path in re.findall(r"\bdocs/[\w/-]+\.md", source.read_text())}
    assert named and [path for path in named if not (REPOSITORY / path).exists()] == []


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
        assert find_profile(file.stem).name == file.stem and "TRIED" in file.read_text()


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


@pytest.mark.parametrize("page", ["reference/workflows.md", "reference/clusters.md", "reference/placement.md"])
def test_a_page_s_examples_run_on_the_mini_cluster(mini, page):
    lines = [command for block in blocks(page, "console") for command, _ in transcript(block)]
    assert lines or blocks(page, "python")
    mini.sh("\n".join(["set -e", *lines]))
    for program in blocks(page, "python"):
        mini.sh("python -", stdin=program.encode())


def test_the_programs_on_the_page_of_stores_run(local):
    local.sh("python -", stdin="".join(blocks("reference/stores.md", "python")).encode())
    for store in ("ones.zarr", "run.zarr"):
        assert local.json("verify", store)["ok"]
