"""A plan, a run, a network and a movie as HTML."""

from __future__ import annotations

import base64
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpckit.engine.state import RunState
from hpckit.engine.task import State
from hpckit.model.site import Domain, Node, Topology
from hpckit.model.units import MIB, human_size, plural
from hpckit.placement import hostlist
from hpckit.views import markup
from hpckit.views.markup import COLOURS, GREY, Html, tag
from hpckit.views.status import count_tasks, explain, how_far, logs_of
from hpckit.views.tallies import describe_counts, describe_effects

#: A larger movie would swell the notebook's file.
MAX_INLINE = 50 * MIB


@dataclass(frozen=True)
class Movie:
    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str:
        if (size := self.path.stat().st_size) > MAX_INLINE:
            return markup.note(f"{self.path} is {human_size(size)}, too large to put into a page")
        source = f"data:video/mp4;base64,{base64.b64encode(self.path.read_bytes()).decode()}"
        return tag("video", src=source, controls="", loop="", muted="", autoplay="", style="max-width:100%")


def plan_page(plan: Mapping[str, Any]) -> Html:
    """From a plan's JSON."""
    rows = []
    for name, step in plan["steps"].items():
        counts = markup.join(describe_counts(step), *map(markup.note, describe_effects(step)))
        jobs = map(_planned_job, [*step["jobs"], *step["later"]][:4])
        rows.append((tag("b", name), counts, markup.join(*jobs)))
    for name, group in plan["groups"].items():
        rows.append((tag("b", f"group {name}"), markup.join(", ".join(group["steps"])), _planned_job(group)))
    cost = [markup.note(f"at most {plan['gpu_hours']:,.2f} GPU-hours")] if plan["backend"] != "local" else []
    table = markup.table(("step", "tasks", "jobs"), rows)
    return markup.card(f"Plan of {plan['run']}", plan["site"], table, *cost, *map(markup.note, plan["notes"]))


def _planned_job(job: Mapping[str, Any]) -> Html:
    return tag(
        "details",
        tag("summary", job["summary"], style="cursor:pointer;display:list-item"),
        *map(markup.note, job["explanation"]),
        markup.block(job["script"]),
    )


def run_page(state: RunState) -> Html:
    rows, failures = [], []
    for name, tasks in state.tasks.items():
        counts, (done, remark) = count_tasks(tasks), how_far(state, name)
        total = counts.total() or 1
        shares = [(done / total, COLOURS["succeeded"]), (counts[State.FAILED] / total, COLOURS["failed"])]
        rows.append((tag("b", name), markup.badge(state.state_of(name)), markup.bar(shares), remark))
        for task in [task for task in tasks if task.state is State.FAILED][:2]:
            failures.append(tag("div", f"{name}[{task.index}] failed: {explain(state, state.plan.steps[name], task)}"))
            failures += (markup.block(log.tail(10)) for log in logs_of(task)[-1:])
    silent = [markup.note("Slurm does not answer; still trying")] if state.queue.unreachable else []
    return markup.card(f"Run {state.run.name}", state.state, markup.table((), rows), *failures, *silent)


def network_page(topology: Topology, nodes: Mapping[str, Node], marked: Collection[str] = ()) -> Html:
    """A tree that unfolds. With `marked` nodes, it shows only the switches above them."""
    named = {domain.name: domain for domain in topology.domains}
    below = {child for domain in topology.domains for child in domain.children}
    seen: set[str] = set()

    def branches(domains: list[Domain], unfold: bool) -> Iterator[Html]:
        for domain in domains:
            own = [node for node in domain.nodes if node in (marked or nodes or (node,))]
            if not own:
                continue
            label = tag("b", domain.name, style="display:inline-block;min-width:90px")
            size = f"{len(own):,} of {len(domain.nodes):,} nodes" if marked else plural(len(own), "node")
            line = markup.join(label, " ", _usage(own, nodes), " ", size)
            children = [named[child] for child in domain.children if child not in seen]
            seen.update(domain.children)
            if not children:
                yield tag("div", line, " ", tag("span", hostlist.abridge(own), style="opacity:.6"))
                continue
            inner = tag("div", *branches(children, bool(marked) or len(children) < 4), style="margin-left:22px")
            summary = tag("summary", line, style="cursor:pointer;display:list-item")
            yield tag("details", summary, inner, **({"open": ""} if unfold else {}))

    if topology.kind == "flat":
        return markup.join(_usage(list(nodes), nodes), " ", hostlist.abridge(marked or nodes) or "nothing is described")
    return markup.join(*branches([domain for domain in topology.domains if domain.name not in below], True))


def _usage(names: list[str], nodes: Mapping[str, Node]) -> Html:
    known = [nodes[name] for name in names if name in nodes]
    if not (total := sum(node.hardware.count() for node in known)):
        return Html()
    busy = sum(node.used.count() for node in known)
    free = sum(node.hardware.count() - node.used.count() for node in known if node.open)
    bar = markup.bar([(free / total, COLOURS["succeeded"]), (busy / total, GREY)])
    return markup.join(bar, f" {free:,} of {total:,} GPUs free on")
