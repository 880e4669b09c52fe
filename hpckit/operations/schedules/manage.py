"""Adds, describes, pauses and removes schedules."""

from __future__ import annotations

import itertools
import os
import re
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hpckit.backends import open_backend
from hpckit.backends.slurm.script import quote
from hpckit.model.errors import HpckitError, InputError
from hpckit.model.params import locate
from hpckit.model.profile import Profile, find_profile, state_folder
from hpckit.model.resources import Needs
from hpckit.model.secrets import conceal
from hpckit.model.textfile import missing_file
from hpckit.model.units import human_time
from hpckit.model.where import Where
from hpckit.operations.schedules import notices, tables
from hpckit.operations.schedules.records import (
    Beat,
    Due,
    Policy,
    Schedule,
    ScheduleDir,
    failures_in_a_row,
    find_schedule,
    schedule_dir,
    why_paused,
)
from hpckit.operations.schedules.tick import local_time, surroundings
from hpckit.operations.schedules.times import check_expression, check_zone, tick_minutes, times_after
from hpckit.records import files

#: Seconds after a due time by which a tick should have seen it.
OVERDUE = 300
#: What a schedule keeps of the user's environment.
_KEPT = re.compile(
    r"(PATH|LD_LIBRARY_PATH|PYTHONPATH|VIRTUAL_ENV|CONDA_PREFIX|MODULE(PATH|SHOME)|LANG|LC_\w+|SLURM_CONF(_SERVER)?"
    r"|SLURM_CLUSTERS|SBATCH_(ACCOUNT|QOS)|XDG_CONFIG_HOME|(https?|no)_proxy)"
)


def add_schedule(
    file: str | os.PathLike[str],
    cron: str,
    params: Mapping[str, Any] | None = None,
    *,
    policy: Policy | None = None,
    name: str | None = None,
    timezone: str | None = None,
    via: str | None = None,
    env: Sequence[str] = (),
    site: str | None = None,
    local: bool = False,
) -> ScheduleDir:
    """Check the workflow, and install an entry for it. Adding the same file again changes its schedule."""
    from hpckit.api.submit import plan
    from hpckit.model.workflow import load

    cron, timezone, workflow, profile = check_expression(cron), check_zone(timezone), load(file), find_profile(site)
    policy, name = _checked(policy or Policy()), name or workflow.name
    if not re.fullmatch(r"\w[\w.-]{0,47}", name):
        raise Where("--name").expected("up to 48 letters, digits, dots, dashes and underscores", name)
    folder, via = schedule_dir(name), via or profile.schedule_via or tables.choose()
    old = files.read(folder.record, Schedule)
    path = os.path.abspath(file)
    if old and old.file != path and os.path.exists(old.file):
        raise InputError(f"the schedule '{name}' runs {old.file}", "Give another --name, or remove that one.")
    schedule = Schedule(
        *(name, path, os.getcwd(), dict(params or {}), cron, timezone, via, os.uname().nodename, policy),
        since=time.time(),
        env=_environment(env, profile),
        site=profile.file,
        local=local,
    )
    if conceal(stored := [schedule.params, schedule.env, policy.notify_webhook, policy.notify_command], {}) != stored:
        remedy = "Put it in a file that only you can read, and give that file or let the task read it."
        raise InputError("a schedule is stored, so it cannot hold a credential", remedy)
    for param in (*workflow.params.values(), *workflow.bound_params.values()):
        if param.env in schedule.env:
            remedy = "Keep it in a file that only you can read: {type: secret, file: PATH}."
            raise InputError(f"a schedule is stored, so it cannot hold the secret in {param.env}", remedy, "--env")
    if old:
        since = old.since if (old.cron, old.timezone) == (cron, timezone) else schedule.since
        schedule = replace(schedule, since=since, paused=old.paused, resumed=old.resumed)
    prepared = plan(
        workflow, params, label="trial", site=profile, local=local, absent=[] if policy.if_changed else None
    )
    if policy.if_changed and not (policy.watch or prepared.state.plan.inputs):
        raise InputError("the workflow has no input files to watch", "Give a step `inputs`, or use --watch.")
    if policy.max_gpu_hours is not None and not prepared.gpu_hours <= policy.max_gpu_hours:
        cause = f"one run could use {prepared.gpu_hours:.3g} GPU-hours, so none would start"
        raise InputError(cause, "Raise the cap, or lower the steps' time.", "--max-gpu-hours")
    folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    files.publish(folder.record, schedule)
    try:
        _install(folder, schedule, profile)
    except BaseException:
        files.publish(folder.record, old) if old else shutil.rmtree(folder.path)
        raise
    if old and old.via not in (via, "none"):
        tables.edit(old.via, name, "")
    return folder


def remove_schedule(name: str) -> str:
    """Its runs are kept. Gives a warning, if there is one."""
    schedule = (folder := find_schedule(name)).read()
    if schedule.via != "none":
        tables.edit(schedule.via, name, "")
    shutil.rmtree(folder.path)
    elsewhere = schedule.via == "cron" and schedule.host != os.uname().nodename
    return f"its entry is in the crontab of {schedule.host}, and removes itself at its next tick" * elsewhere


def set_paused(name: str, paused: bool) -> None:
    """Resuming forgets the failures and the times of the pause, and puts back an entry that was disabled."""
    schedule = (folder := find_schedule(name)).read()
    if not paused and _entry_problem(schedule):
        with surroundings(schedule):
            _install(folder, schedule, find_profile(schedule.site))
    if not paused:
        since = time.time() if why_paused(schedule, folder.history()) else schedule.since
        schedule = replace(schedule, since=since, resumed=time.time())
    files.publish(folder.record, replace(schedule, paused=paused))


def describe_schedule(folder: ScheduleDir, now: float | None = None, check_entry: bool = True) -> dict[str, Any]:
    """What `hpckit schedule list --json` prints."""
    schedule, history, now = folder.read(), folder.history(), now or time.time()
    beat, paused = files.read(folder.beat, Beat), why_paused(schedule, history)
    seen = max(schedule.since, history[-1].time if history else 0)
    late = now - next(times_after(schedule.cron, schedule.timezone, seen)).timestamp()
    state, message = ("paused", paused) if paused else ("active", "")
    if problem := check_entry and _entry_problem(schedule):
        state, message = "disabled", f"{problem}; `hpckit schedule resume {schedule.name}` puts it back"
    elif not paused and late > OVERDUE:
        state, message = (
            "overdue",
            f"a run was due {human_time(late)} ago; is {schedule.via} running on {schedule.host}?",
        )
    runs = [due for due in history if not due.result or due.result.state != "skipped"]
    successes = [due.result.time for due in history if due.result and due.result.state == "succeeded"]
    coming = itertools.islice(times_after(schedule.cron, schedule.timezone, now), 3)
    return {
        **{key: getattr(schedule, key) for key in ("name", "file", "cron", "timezone", "via", "host")},
        "state": state,
        "message": message,
        "next": [due.isoformat() for due in coming],
        "last": _due_json(schedule, history[-1]) if history else None,
        "last_run": _due_json(schedule, runs[-1]) if runs else None,
        "last_success": successes[-1] if successes else None,
        "last_tick": beat and vars(beat),
        "failures_in_a_row": failures_in_a_row(schedule, history),
        "gpu_hours": sum(d.result.gpu_hours for d in history if d.result and d.time > now - schedule.policy.per),
        "max_gpu_hours": schedule.policy.max_gpu_hours,
        "dir": str(folder.path),
    }


def raise_alarm(folder: ScheduleDir, described: Mapping[str, Any]) -> list[HpckitError]:
    """A schedule that has stopped cannot say so itself, so whoever notices sends its failure notice, once."""
    schedule = folder.read()
    if described["state"] not in ("disabled", "overdue") or "failure" not in schedule.policy.notify_on:
        return []
    text = f"hpckit schedule {schedule.name} is {described['state']}: {described['message']}"
    notice = {"event": "failure", "schedule": schedule.name, "due": "", "state": "stopped", "run": "", "text": text}
    with surroundings(schedule):
        occasion = max(schedule.since, *(due.time for due in folder.history()), 0)
        return list(notices.notify(folder, schedule.policy, int(occasion), notice))


def _due_json(schedule: Schedule, due: Due) -> dict[str, Any]:
    state = due.result.state if due.result else "running" if due.launch else "pending"
    return {
        "due": local_time(schedule, due.time).isoformat(),
        "state": state,
        "message": due.result.message if due.result else "",
        "run": due.launch and due.launch.run,
    }


def _entry_problem(schedule: Schedule) -> str:
    if schedule.via == "none" or (schedule.via == "cron" and schedule.host != os.uname().nodename):
        return ""
    try:
        entry = tables.find(tables.read(schedule.via), schedule.name) or ""
    except HpckitError:
        return ""
    if tables.DISABLED in entry:
        return "Slurm has disabled its entry, as it does when the entry's job is cancelled"
    return "" if re.search(r"^[\d*].* tick ", entry, re.MULTILINE) else f"its entry is gone from {schedule.via}"


def _install(folder: ScheduleDir, schedule: Schedule, profile: Profile) -> None:
    if schedule.via == "none":
        return
    command = ["env", f"XDG_STATE_HOME={state_folder().parent}"]
    command += (f"{name}={schedule.env[name]}" for name in ("LD_LIBRARY_PATH", "PYTHONPATH") if name in schedule.env)
    command += [sys.executable, "-P", "-m", "hpckit", "tick", "--schedule", schedule.name]
    options = _job_options(folder, profile) if schedule.via == "scrontab" else ()
    entry = tables.entry(schedule.name, tick_minutes(schedule.cron), command, schedule.via, options, str(folder.log))
    tables.edit(schedule.via, schedule.name, entry)


def _job_options(folder: ScheduleDir, profile: Profile) -> list[str]:
    """A tick is a job as small as a helper, unless the profile says what the site wants of it."""
    from hpckit.planning.directives import directives
    from hpckit.planning.place import Placement
    from hpckit.planning.requests import helper_fit

    flags = {"time": "10", **({"account": profile.account} if profile.account else {})}
    if not profile.scrontab:
        site = open_backend("slurm", profile).site()
        if (sized := helper_fit(site, Needs())) is None:
            remedy = "Use --via cron, or set `scrontab` in the site profile."
            raise InputError("no partition here takes a small job that may submit others", remedy)
        flags = {d.name: d.value for d in directives(sized, Placement(), site)}
    flags |= {"job-name": f"hpckit-tick-{folder.path.name}", "output": "/dev/null", **dict(profile.scrontab)}
    return [f"--{name}={quote(value)}" if value else f"--{name}" for name, value in flags.items()]


def _environment(names: Sequence[str], profile: Profile) -> dict[str, str]:
    for name in names:
        if name not in os.environ:
            raise InputError(f"{name} is not set", "Export it first; the schedule keeps its value.", "--env")
    in_profile = re.findall(r"\$\{?(\w+)", Path(profile.file).read_text(errors="replace")) if profile.file else []
    wanted = {*names, *in_profile} - {"TMPDIR"}
    kept = {name: value for name, value in os.environ.items() if _KEPT.fullmatch(name)}
    return {name: value for name, value in kept.items() if conceal(value, {}) == value} | {
        name: os.environ[name] for name in wanted if name in os.environ
    }


def _checked(policy: Policy) -> Policy:
    Where("--overlap").choice(policy.overlap, ("skip", "queue", "replace"))
    Where("--missed").choice(policy.missed, ("latest", "all", "none"))
    for event in policy.notify_on:
        Where("--notify-on").choice(event, ("failure", "recovery", "success"))
    if policy.notify_mail and not re.fullmatch(r"\w[\w.+@-]*", policy.notify_mail):
        raise Where("--notify-mail").expected("one mail address", policy.notify_mail)
    hook, here = policy.notify_webhook, Path.cwd()
    if (
        hook
        and not re.fullmatch(r"https?://([\w.:@-]+|\[[\w:]+\](:\d+)?)([/?]\S*)?", hook)
        and not os.path.isfile(hook)
    ):
        raise Where("--notify-webhook").expected("an http or https URL, or a file that holds one", hook)
    if policy.per <= 0:
        raise Where("--per").expected("a time, such as 30d", policy.per)
    if policy.metrics and not os.path.isdir(folder := os.path.dirname(locate(policy.metrics, here))):
        raise missing_file(Path(folder), "--metrics")
    return replace(
        policy,
        if_changed=policy.if_changed or bool(policy.watch),
        watch=tuple(locate(path, here) for path in policy.watch),
        notify_webhook=hook and locate(hook, here),
        metrics=policy.metrics and locate(policy.metrics, here),
    )
