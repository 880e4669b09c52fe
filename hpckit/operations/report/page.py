"""A report as one HTML page that needs no other file and no network."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpckit.backends import open_backend
from hpckit.engine.state import RunState
from hpckit.model.errors import HpckitError
from hpckit.model.site import Site, Topology
from hpckit.model.units import MIB, human_time, plural
from hpckit.operations.report import charts, words
from hpckit.operations.report.curves import training_section
from hpckit.operations.report.graph import step_graph
from hpckit.operations.report.results import image, published_section, results_section
from hpckit.views import markup
from hpckit.views.functions import step_title
from hpckit.views.graph import nodes_of
from hpckit.views.markup import COLOURS, Html, tag
from hpckit.views.pages import Movie, network_page
from hpckit.views.status import outputs_of

FRAMES = 6
MAX_FRAME = 2 * MIB
#: A step shows the nodes of this many jobs, and the pictures of this many tasks.
MAX_SHOWN = 3
_STYLE = """
:root{color-scheme:light dark}
body{font:14px/1.5 system-ui,sans-serif;max-width:940px;margin:28px auto;padding:0 16px}
h1{font-size:22px;margin:0}h2{font-size:16px;margin:28px 0 8px}h3{font-size:15px;margin:0 0 6px}
.tiles{display:flex;flex-wrap:wrap;gap:10px;margin-top:14px}
.tiles>div,section{border:1px solid #8884;border-radius:8px;padding:10px 14px}
.tiles>div{flex:1;white-space:nowrap}.tiles b{display:block;font-size:17px}
section{margin:10px 0}.sides{display:flex;flex-wrap:wrap;gap:4px 36px}.sides>div{flex:1;min-width:300px}
.frames{display:grid;grid-template-columns:repeat(6,1fr);gap:4px;margin-top:8px}
.frames img{width:100%;border-radius:4px}video{width:320px;border-radius:4px;margin-top:8px}
.wide{overflow-x:auto;white-space:nowrap;font-variant-numeric:tabular-nums}
.figures{display:grid;grid-template-columns:repeat(auto-fill,minmax(220px,1fr));gap:14px}
figure{margin:0}figure img{border:1px solid #8884;border-radius:4px;background:#fff;box-sizing:border-box}
figcaption{font-size:12px;overflow-wrap:anywhere}
"""


def report_page(state: RunState, report: words.Figures) -> str:
    site = None
    if state.plan.backend == "slurm":
        with contextlib.suppress(HpckitError):  # without the network, nodes are still listed
            site = open_backend("slurm", state.plan.profile).site()
    began = report["began"] and datetime.datetime.fromtimestamp(report["began"]).astimezone()
    facts: list[Any] = [report["site"], began and began.strftime("%Y-%m-%d %H:%M %Z")]
    facts += (f"{name}={value}" for name, value in state.plan.params.items() if value is not None)
    training = [training_section(name, step["training"]) for name, step in report["steps"].items() if step["training"]]
    body = [
        tag("h1", report["run"], " ", markup.badge(report["state"])),
        markup.note(" · ".join(filter(None, facts))),
        tag("div", *(tag("div", name, tag("b", value)) for name, value in words.totals(report)), class_="tiles"),
        tag("h2", "Steps"),
        step_graph(nodes_of(state.plan), report["steps"]),
        *results_section(state),
        *published_section(state),
        *([tag("h2", "Metrics and lost time"), *training] if training else []),
        *([tag("h2", "Timeline"), charts.timeline(report)] if began else []),
        tag("h2", "Use against request"),
        *(_step(state, site, name, step) for name, step in report["steps"].items() if step["jobs"]),
    ]
    head = Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width">')
    head = tag("head", head, tag("title", f"hpckit: {report['run']}"), tag("style", Html(_STYLE)))
    return "<!doctype html>" + tag("html", head, tag("body", *body), lang="en")


def _step(state: RunState, site: Site | None, name: str, step: words.Figures) -> Html:
    rows = [
        (what, "" if share is None else markup.bar([(share, COLOURS["running"])], 110), used, asked)
        for what, used, asked, share in words.use_against_request(step)
    ]
    held = f"{words.amount(step['gpu_hours'])} GPU-hours, " * bool(step["gpu_hours"])
    summary = f"{plural(len(step['jobs']), 'job')}, {held}queued for up to {human_time(words.queued(step))}"
    use = [markup.table(("", "", "used", "requested"), rows), markup.note(words.storage(step))]
    if step["suggested"]:
        use.append(markup.block(words.resources_block(step)))
    heading = (step_title(name, step), " ", markup.badge(step["state"]), " ")
    places = []
    for job in step["jobs"][-MAX_SHOWN:]:
        known = site and any(partition.name == job["partition"] for partition in site.partitions)
        topology = site.topology(job["partition"]) if site and known else Topology()
        places += [markup.note(f"job {job['id']}"), network_page(topology, {}, job["nodes"])]
    return tag(
        "section",
        tag("h3", *heading, tag("small", summary, style="font-weight:400")),
        *(tag("div", f"⚠ {warning}", style=f"color:{COLOURS['paused']}") for warning in step["warnings"]),
        tag("div", tag("div", *use), tag("div", *places, style="font-size:13px"), class_="sides"),
        *_pictures(state, name),
    )


def _pictures(state: RunState, name: str) -> Iterator[Html]:
    done = [task for task in state.tasks[name] if task.state == "succeeded"]
    for task in done[:MAX_SHOWN]:
        outputs = [Path(path) for path in outputs_of(state, name, task).values()]
        shown = {
            Path(path) for own, path in outputs_of(state, name, task).items() if own in state.plan.steps[name].publish
        }
        files = (
            file
            for path in outputs
            if path not in shown
            for file in (sorted(path.iterdir()) if path.is_dir() else [path])
        )
        frames = [f for f in files if f.suffix in (".png", ".jpg") and f.is_file() and f.stat().st_size <= MAX_FRAME]
        chosen = dict.fromkeys(frames[(2 * i + 1) * len(frames) // (2 * FRAMES)] for i in range(FRAMES * bool(frames)))
        if chosen:
            yield tag("div", *map(image, chosen), class_="frames" if len(chosen) > 1 else "")
        yield from (Html(Movie(path)._repr_html_()) for path in outputs if path.suffix == ".mp4" and path.is_file())
