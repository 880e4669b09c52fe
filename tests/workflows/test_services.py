"""Services start before their task, and never outlive it."""

import json

import pytest

from tests.harness import only, until

SERVER = "echo $$ > pid; sleep 0.5; exec python -m http.server --bind {{ services.web.host }} {{ services.web.port }}"
FETCH = "python -c \"import urllib.request as u; print(u.urlopen('http://{{ services.web.address }}/hello').read().decode())\""


def flow(run, service, **keys):
    return json.dumps({"steps": {"a": {"run": run, "services": {"web": service}, **keys}}})


def is_gone(local, file="pid"):
    return not local.exists(f"/proc/{local.read(file).strip()}/fd/1")


def test_every_rank_reaches_a_service_that_is_ready_before_it(project):
    project.write("hello", "served")
    resources = {"processes": 2} | ({} if project.flags else {"nodes": 2})
    project.finish(flow(FETCH, {"run": SERVER}, launch="ranks", resources=resources))
    log = project.hpckit("logs", "a").stdout
    assert "[0] served\n" in log and "[1] served\n" in log and log.count("[web] ") >= 2


def test_a_service_that_detaches_itself_is_waited_for_by_its_ready_and_stopped_with_a_term(local):
    local.write("daemon.sh", "trap 'touch stopped; exit' TERM; echo $$ > pid; sleep 0.5; touch up; while :; do sleep 0.1; done")  # fmt: skip
    local.finish(flow("test -e up -a ! -e stopped", {"run": "setsid -f bash daemon.sh", "ready": "test -e up"}))
    assert is_gone(local) and local.exists("stopped")


@pytest.mark.parametrize(
    ("service", "message"),
    [
        ({"run": "echo no licence; exit 4"}, "the service web has ended: exit code 4"),
        ({"run": "sleep 600", "ready": "sleep 600", "timeout": "1s"}, "is not ready after 1s: its `ready` still fails"),
        ({"run": "sleep 600", "ready": "no-curl -sf x"}, "names a program that"),
        ({"run": "until [ -e ran ]; do sleep 0.1; done", "ready": "true"}, "the service web has ended: it exited"),
    ],
)
def test_a_service_that_fails_fails_the_task(local, service, message):
    task = only(local.finish(flow("touch ran; sleep 600", service, restarts=2), check=1), "a")
    assert task["reason"] == "service" and message in task["message"]
    assert local.exists("ran") == (service.get("ready") == "true")
    assert ("no-curl: command not found" in task["log_tail"]) == ("program" in message)


def test_a_service_and_its_task_end_when_their_monitor_is_killed(local):
    run = "echo $$ > task; kill -9 $(ps -o ppid= -p $PPID); sleep 600"
    local.finish(flow(run, {"run": "setsid -f sh -c 'echo $$ > pid; exec sleep 600'", "ready": "test -s pid"}), check=1)
    until(lambda: is_gone(local) and is_gone(local, "task"), "both to end", 10)


def test_a_service_s_script_counts_as_code_and_works_in_a_used_workflow(local):
    local.write("serve.sh", "echo one > said; sleep 600")
    service = {"run": "bash serve.sh {{ services.web.port }} {{ word }}", "ready": "test -s said"}
    inner = json.loads(flow("cat said; rm said", service)) | {"params": {"word": "x"}}
    local.write("inner.yaml", json.dumps(inner))
    local.finish("steps: {b: {use: inner.yaml}}")
    local.write("serve.sh", "echo two > said; sleep 600")
    local.finish()
    assert local.hpckit("logs", "b.a").stdout.splitlines()[-1] == "two"


def test_a_param_may_still_be_called_services(local):
    local.finish("params: {services: x}\nsteps: {a: {run: 'echo {{ services }} > seen'}}")
    assert local.read("seen") == "x\n"
