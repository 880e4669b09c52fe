"""A sweep with dependants, under edits, purges, and random kills of submitters, tasks, nodes and the controller.

HPCKIT_CHAOS_SEED chooses another sequence of faults.
"""

import os
import random
import shlex
import time
from collections import Counter

import pytest

from tests.harness import only, root, until

FLOW = """
    params: {n: 1}
    x-sturdy: &sturdy {retries: 50, resources: {gpus: 1}}
    steps:
      square:
        <<: *sturdy
        sweep: {i: {range: "{{ n }}"}}
        run: |
          echo torn > {{ outputs.x }}
          sleep 1
          until [ -e go ]; do sleep 1; done
          echo $(( {{ i }} * {{ i }} + OFFSET )) $RANDOM$RANDOM > {{ outputs.x }}
        outputs: {x: x}
      double:
        <<: *sturdy
        each: square
        pack: false
        run: sleep 0.5; read number mark < {{ steps.square.x }}; echo $(( FACTOR * number )) $mark > {{ outputs.x }}
        outputs: {x: x}
      total:
        <<: *sturdy
        run: cat {{ steps.double.x }} > {{ outputs.all }}
        outputs: {all: all}
    """

#: A controller that is killed in its first minutes has not written all its state files, and needs -i to start.
RESTART = "runuser -u slurm -- slurmctld -i"

SUCCESSES = """
    import hpckit, json

    attempts = (attempt for entry in hpckit.open_run().observe().records.entries() for attempt in entry.attempts())
    found = [f"{own.entry.batch.step} {own.key} {own.provenance}" for own in attempts if own.has_result]
    print(json.dumps(found))
    """


@pytest.mark.parametrize(
    ("tasks", "rounds"), [(24, 2), pytest.param(150, 12, marks=[pytest.mark.slow, pytest.mark.timeout(1200)])]
)
def test_every_result_is_right_and_no_task_succeeds_twice(mini, tasks, rounds):
    draw = random.Random(int(os.environ.get("HPCKIT_CHAOS_SEED", 1)))
    submit = f"hpckit submit flow.yaml -p n={tasks}"
    values = {"OFFSET": 0, "FACTOR": 2}

    def write_flow():
        mini.write("flow.yaml", FLOW.replace("OFFSET", str(values["OFFSET"])).replace("FACTOR", str(values["FACTOR"])))

    def submit_until_taken():
        until(lambda: mini.sh(submit, check=None).returncode == 0, "a submit that Slurm answers")

    write_flow()
    # Undone last to first. Slurm 22.05 knows a node's GPUs again only once that node has registered.
    mini.undo += [(f"gpu0{number}", "pkill -HUP -x 'slurmd(-wlm)?'") for number in range(1, 5)]
    mini.undo.append(("controller", f"pgrep slurmctld || {RESTART}"))

    def node():
        return f"gpu0{draw.randint(1, 4)}"

    def kill_submitters():
        mini.sh(" ".join(f"timeout -s KILL {draw.uniform(0.3, 1.5):.2f} {submit} --wait &" for _ in range(3)) + " wait")

    def kill_tasks():
        root(node(), "pkill -9 -u researcher -x sleep", check=None)

    def kill_runners():
        root(node(), "pkill -9 -u researcher -f hpckit.runtime", check=None)

    def kill_workers_within_a_line():
        """They are frozen while half a line is added to their journals, and never go on."""
        host = node()
        root(host, "pkill -STOP -u researcher -f hpckit.runtime", check=None)
        journals = f"grep -l {host} .hpckit/*/batches/square/*/*.journal"
        mini.sh(f"""for journal in $({journals}); do printf '["o",0,1.5,2.5,0,' >> $journal; done""", check=None)
        root(host, "pkill -9 -u researcher -f hpckit.runtime", check=None)

    def fail_node():
        update = f"scontrol update node={node()}"
        # A node that registers in between has come back by itself.
        root("controller", f"{update} state=down reason=chaos && {{ {update} state=resume || true; }}")

    def kill_controller():
        root("controller", f"pkill -9 slurmctld; while pgrep slurmctld; do sleep 0.1; done; {RESTART}")
        until(lambda: "UP" in root("login", "scontrol ping", check=None), "the controller")

    def edit():
        """Each has two versions, so every other edit undoes one."""
        values[draw.choice(list(values))] ^= 1
        write_flow()
        submit_until_taken()

    def purge():
        outputs = mini.sh("ls .hpckit/*/steps/{square,double}/*/x", check=None).stdout.splitlines()
        for output in draw.sample(outputs, min(len(outputs), 2)):
            mini.sh(f"rm -f '{output}'")
        submit_until_taken()

    def count_ends(outcome):
        search = f"""grep -rF --include='*.end.json' --include='*.journal' '"{outcome}"' .hpckit"""
        return int(mini.sh(f"{search} | wc -l", check=None).stdout)

    def kill_tasks_and_count_failures():
        kill_tasks()
        return count_ends("failed")

    def has_jobs():
        """A restarted controller may launch a helper twice. It then holds that, until an advance cancels it."""
        return any(not reason.endswith("requeued held") for reason in mini.queue("%r"))

    def await_progress():
        """With nobody advancing the run from outside."""
        before, nudged = count_ends("succeeded"), time.monotonic()

        def moved():
            nonlocal nudged
            if time.monotonic() > nudged + 5:
                # A killed controller forgets that jobs ended, and learns it again only when the nodes register.
                for number in range(1, 5):
                    root(f"gpu0{number}", "pkill -HUP -x 'slurmd(-wlm)?'")
                mini.resume_nodes()
                nudged = time.monotonic()
            return count_ends("succeeded") > before or not has_jobs()

        until(moved, "progress", 200)

    kill_submitters()
    mini.hpckit("submit", "flow.yaml", "-p", f"n={tasks}")
    # Any fault may strike a node that is idle. No task ends before `go`, so that at least one is killed halfway.
    until(kill_tasks_and_count_failures, "a killed task")
    mini.sh("touch go")
    faults = [
        kill_submitters,
        kill_tasks,
        kill_runners,
        kill_workers_within_a_line,
        fail_node,
        kill_controller,
        edit,
        purge,
    ]
    for fault in (fault for _ in range(rounds) for fault in draw.sample(faults, len(faults))):
        await_progress()
        fault()
    while has_jobs():
        await_progress()

    status = mini.json("wait", "--timeout", "3m")
    until(lambda: not mini.queue(), "the queue to empty")
    squares = mini.sh(shlex.join(["cat", *(task["outputs"]["x"] for task in status["steps"]["square"]["tasks"])]))
    marks = [line.split()[1] for line in squares.stdout.splitlines()]
    expected = [f"{values['FACTOR'] * (i * i + values['OFFSET'])} {marks[i]}" for i in range(tasks)]
    assert mini.lines(only(status, "total")["outputs"]["all"]) == expected
    successes = Counter(mini.python(SUCCESSES))
    assert len(successes) >= 2 * tasks + 1 and set(successes.values()) == {1}
