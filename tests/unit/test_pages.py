"""A user's text stays text in a page."""

import hpckit
from hpckit.views import markup

TRICK = '<script>alert("x")</script>'


def test_a_failed_run_and_its_plan_show_a_command_s_text_as_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step = hpckit.Step(run=f"echo '{TRICK}'; false", resources={"sbatch": {"comment": TRICK}})
    plan = hpckit.plan(hpckit.Workflow("flow", {"a": step}), local=True)
    for page in (plan._repr_html_(), hpckit.submit(plan)._repr_html_()):
        assert "&lt;script&gt;" in page and "<script" not in page


def test_attributes_are_escaped_and_long_tables_are_cut():
    assert markup.link('"><b>', "x").startswith('<a href="&quot;&gt;&lt;b&gt;"')
    table = markup.table(("n",), [(n,) for n in range(1000)])
    assert table.count("<tr") == markup.MAX_ROWS + 1 and "and 960 more" in table
