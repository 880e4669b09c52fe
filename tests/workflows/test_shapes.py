"""Workflows whose tasks come from their data: globs, groups, joins, late sweeps, conditions and loops."""

import json

import pytest

from tests.harness import only, states

#: Each function notes its calls in ran.log.
TOOLS = """
    import json, os

    def note(*words):
        with open(os.path.join(os.path.dirname(os.environ["HPCKIT_RUN_DIR"]), "..", "ran.log"), "a") as log:
            print(os.environ["HPCKIT_STEP"], *words, file=log)

    def echo(x=None):
        note(json.dumps(x))
        return x

    def load(path):
        note()
        return json.load(open(path))

    def halve(start, previous, round):
        note(start, round)
        x = (previous["x"] if previous else start) / 2
        return {"x": x, "small": x < 1, "round": round}
"""


def values(status, step):
    return [task.get("value") for task in status["steps"][step]["tasks"]]


def params(status, step):
    return [task["params"] for task in status["steps"][step]["tasks"]]


def ran(project):
    """Since it was last asked."""
    lines = sorted(project.lines("ran.log"))
    project.sh("rm -f ran.log")
    return lines


@pytest.fixture
def flow(local):
    local.write("tools.py", TOOLS)
    return local


def test_a_new_file_runs_only_its_own_tasks_and_the_gathers(flow):
    for name, number in [("f10", 10), ("f2", 2)]:
        flow.write(f"in/{name}.txt", str(number))
    status = flow.finish("""
        steps:
          read:
            sweep: {file: {glob: "in/*.txt"}}
            run: echo read {{ file.stem }} >> ran.log; cat {{ file }} > {{ task.value }}
          scale:
            each: read
            sweep: {k: [1, 3]}
            run: echo scale {{ file.stem }} {{ k }} >> ran.log; echo $(({{ steps.read.value }} * {{ k }})) > {{ task.value }}
          per_k: {each: scale, by: k, call: "tools:echo", args: {x: "{{ steps.scale.value }}"}}
          per_file: {each: scale, by: [file], call: "tools:echo", args: {x: "{{ steps.scale.params.k }}"}}
    """)
    assert params(status, "read") == [{"file": f"{flow.dir}/in/f2.txt"}, {"file": f"{flow.dir}/in/f10.txt"}]
    assert values(status, "per_k") == [[2, 10], [6, 30]] and params(status, "per_k") == [{"k": 1}, {"k": 3}]
    assert values(status, "per_file") == [[1, 3], [1, 3]]
    assert flow.exists(".hpckit/flow.default/steps/scale/file=f10.txt,k=3")
    ran(flow)

    flow.write("in/f1.txt", "1")
    assert values(flow.finish(), "per_k") == [[1, 2, 10], [3, 6, 30]]
    gathers = ["per_file [1, 3]", "per_k [1, 2, 10]", "per_k [3, 6, 30]"]
    assert ran(flow) == [*gathers, "read f1", "scale f1 1", "scale f1 3"]

    flow.write("in/f2.txt", "20")
    flow.sh("rm in/f10.txt")
    assert values(flow.finish(), "per_k") == [[1, 20], [3, 60]]
    assert [line for line in ran(flow) if line.startswith("read")] == ["read f2"]


def test_tasks_join_on_their_names_and_two_plain_sweeps_stay_independent(flow):
    status = flow.finish("""
        steps:
          reference: {sweep: {T: [300.0, 280]}, call: "tools:echo", args: {x: "ref{{ T }}"}}
          md: {sweep: {T: [280, 300], replica: {range: 2}}, call: "tools:echo", args: {x: "{{ T }}.{{ replica }}"}}
          plain: {each: md, call: "tools:echo", args: {x: "{{ steps.reference.value }}"}}
          mean: {each: md, by: T, call: "tools:echo", args: {x: ["{{ steps.reference.value }}", "{{ steps.md.value }}"]}}
          back:
            each: md
            call: tools:echo
            args: {x: ["{{ steps.md.value }}", "{{ steps.mean.value[0] }}"]}
          lone: {each: reference, by: T, call: "tools:echo", args: {x: "{{ steps.reference.value }}"}}
          whole: {each: md, by: [], call: "tools:echo", args: {x: "{{ steps.md.value.-1 }}"}}
    """)
    assert values(status, "plain") == [["ref300.0", "ref280"]] * 4
    assert values(status, "mean") == [["ref280", ["280.0", "280.1"]], ["ref300.0", ["300.0", "300.1"]]]
    assert values(status, "back")[2] == ["300.0", "ref300.0"]
    assert values(status, "lone") == [["ref300.0"], ["ref280"]]
    assert values(status, "whole") == ["300.1"]


def test_identical_rows_stay_separate_tasks_through_a_join(flow):
    status = flow.finish("""
        steps:
          a: {sweep: {x: [1, 1]}, call: "tools:echo", args: {x: "{{ task.index }}"}}
          b: {each: a, sweep: {y: [5, 6]}, call: "tools:echo", args: {x: ["{{ steps.a.value }}", "{{ y }}"]}}
          c: {each: b, by: x, call: "tools:echo", args: {x: "{{ steps.b.value }}"}}
    """)
    assert values(status, "c") == [[[0, 5], [0, 6], [1, 5], [1, 6]]]


TOLERANT = """
    steps:
      sim:
        sweep: {system: [good, bad], replica: {range: 2}}
        run: test {{ system }} = good -o -e mended && echo {{ replica }} > {{ task.value }}
      measure:
        each: sim
        run: test {{ replica }} = 0 -o -e mended && echo '"m{{ steps.sim.value }}"' > {{ task.value }}
      mean:
        each: measure
        by: system
        tolerate: true
        call: tools:echo
        args: {x: ["{{ steps.sim.value }}", "{{ steps.measure.value }}"]}
      plot: {tolerate: LIMIT, call: "tools:echo", args: {x: "{{ steps.mean.params.system }}"}}
"""


def test_tolerated_failures_leave_lists_in_step_and_fail_no_run(flow):
    status = flow.finish(TOLERANT.replace("LIMIT", "50%"))
    assert status["state"] == "succeeded"
    assert states(status, "mean") == ["succeeded", "blocked"]
    assert values(status, "mean")[0] == [[0], ["m0"]] and values(status, "plot") == [["good"]]
    assert [task.get("tolerated") for task in status["steps"]["sim"]["tasks"]] == [None, None, True, True]
    assert "2 tolerated" in flow.hpckit("status").stdout
    ran(flow)
    flow.finish()
    assert ran(flow) == []

    flow.write("mended", "")
    status = flow.json("retry")
    assert values(status, "mean") == [[[0, 1], ["m0", "m1"]]] * 2 and values(status, "plot") == [["good", "bad"]]


def test_more_failures_than_are_tolerated_block_the_gather(flow):
    status = flow.finish(TOLERANT.replace("LIMIT", "49%"), check=1)
    assert status["state"] == "failed"
    assert only(status, "plot")["message"] == "1 of 2 tasks of mean did not succeed, and it tolerates 49%"


def test_a_failure_that_another_step_needed_still_fails_the_run(flow):
    status = flow.finish(TOLERANT.replace("LIMIT", "1") + "      copy: {each: sim, run: 'true'}\n", check=1)
    assert only(status, "plot")["state"] == "succeeded" and status["state"] == "failed"


LATE = """
    steps:
      pick: {inputs: {file: pick.json}, call: "tools:load", args: {path: "{{ inputs.file }}"}}
      refine:
        when: "{{ steps.pick.value.go }}"
        sweep: {start: "{{ steps.pick.value.best }}"}
        max_tasks: 3
        repeat: {until: small, max: 4}
        call: tools:halve
        args: {start: "{{ start }}", previous: "{{ task.previous }}", round: "{{ task.round }}"}
      twice: {each: refine, call: "tools:echo", args: {x: "{{ steps.refine.value.x }}"}}
      all: {call: "tools:echo", args: {x: "{{ steps.twice.value }}"}}
"""


def test_a_late_sweep_of_loops_reruns_only_what_a_new_list_adds(flow):
    flow.write("pick.json", '{"go": true, "best": [1, 6]}')
    flow.write("flow.yaml", LATE)
    plan = flow.json("plan", "flow.yaml")["steps"]
    assert (plan["refine"]["max_tasks"], plan["refine"]["max_rounds"], plan["twice"]["max_tasks"]) == (3, 4, 3)
    status = flow.finish()
    assert values(status, "all") == [[0.5, 0.75]]
    assert [task["rounds"] for task in status["steps"]["refine"]["tasks"]] == [1, 3]
    assert [line for line in ran(flow) if "refine" in line] == ["refine 1 0", "refine 6 0", "refine 6 1", "refine 6 2"]

    assert "nothing to submit" in flow.hpckit("plan", "flow.yaml").stdout
    flow.write("pick.json", '{"go": true, "best": [6, 0.5]}')
    assert values(flow.finish(), "all") == [[0.75, 0.25]]
    assert ran(flow) == ["all [0.75, 0.25]", "pick", "refine 0.5 0", "twice 0.25"]

    status = flow.finish(None, "--label", "again", "--reuse")
    assert values(status, "all") == [[0.75, 0.25]] and ran(flow) == []


@pytest.mark.parametrize(("picked", "state"), [({"go": False}, "skipped"), ({"go": True, "best": []}, "succeeded")])
def test_a_skipped_or_empty_sweep_gathers_to_an_empty_list(flow, picked, state):
    flow.write("pick.json", json.dumps(picked))
    status = flow.finish(LATE)
    assert [status["steps"][name]["state"] for name in ("refine", "twice")] == [state, state]
    assert values(status, "all") == [[]] and status["state"] == "succeeded"
    assert state in flow.hpckit("status").stdout
    flow.hpckit("report")


@pytest.mark.parametrize(
    ("picked", "message"),
    [
        ({"go": True, "best": [1, 2, 3, 4]}, "the sweep gives 4 tasks, and the step may have 3"),
        ({"go": True, "bests": [1]}, "has no field 'best'. Did you mean 'bests'?"),
        ({"go": True, "best": 5}, "Give a list"),
        ({"go": "perhaps"}, "Give true or false"),
    ],
)
def test_a_late_sweep_that_cannot_be_listed_fails_the_run_and_says_why(flow, picked, message):
    flow.write("pick.json", json.dumps(picked))
    status = flow.finish(LATE, check=1)
    assert status["steps"]["refine"]["state"] == "failed" and message in status["steps"]["refine"]["message"]
    assert only(status, "all")["state"] == "blocked"


def test_a_loop_that_does_not_converge_fails_and_goes_on_under_a_higher_bound(flow):
    flow.write("pick.json", '{"go": true, "best": [40]}')
    assert "small is still false after 4 rounds" in only(flow.finish(LATE, check=1), "refine")["message"]
    ran(flow)
    assert values(flow.finish(LATE.replace("max: 4", "max: 9")), "all") == [[0.625]]
    assert [line for line in ran(flow) if "refine" in line] == ["refine 40 4", "refine 40 5"]


def test_a_fixed_number_of_rounds_passes_files_on(flow):
    status = flow.finish("""
        steps:
          grow:
            repeat: 3
            run: |
              test -z "{{ task.previous_dir }}" || cat {{ task.previous_dir }}/log > {{ outputs.log }}
              echo {{ task.round }} >> {{ outputs.log }}
            outputs: {log: log}
          read: {run: "paste -s -d + {{ steps.grow.log }} > sum"}
    """)
    assert flow.read("sum") == "0+1+2\n" == "+".join(flow.lines(only(status, "grow")["outputs"]["log"])) + "\n"


def test_a_table_or_files_that_a_step_made_can_be_swept(flow):
    status = flow.finish("""
        steps:
          split:
            run: |
              printf 'name;size\\na;1.10\\nb;2\\n' > {{ outputs.table }}
              mkdir {{ outputs.parts }}; echo 7 > {{ outputs.parts }}/x.dat; echo 8 > {{ outputs.parts }}/y.dat
            outputs: {table: t.csv, parts: parts}
          row: {sweep: "{{ steps.split.table }}", run: "echo '\\"{{ name }}{{ size }}\\"' > {{ task.value }}"}
          named: {each: row, by: name, call: "tools:echo", args: {x: "{{ steps.row.value }}"}}
          part: {sweep: {p: {glob: "{{ steps.split.parts }}/*.dat"}}, run: "cat {{ p }} > {{ task.value }}"}
          count: {each: part, sweep: {i: {range: [6, "{{ steps.part.value }}"]}}, call: "tools:echo", args: {x: "{{ i }}"}}
    """)
    assert values(status, "named") == [["a1.10"], ["b2"]]
    assert values(status, "part") == [7, 8] and values(status, "count") == [6, 6, 7]


def test_a_skip_spreads_to_what_needs_it_and_drops_out_of_lists(flow):
    status = flow.finish("""
        params: {extra: false}
        steps:
          check: {sweep: {n: [0, 1, 2]}, call: "tools:echo", args: {x: {ok: "{{ n }}"}}}
          work: {each: check, when: "{{ steps.check.value.ok }}", call: "tools:echo", args: {x: "{{ n }}"}}
          more: {each: work, call: "tools:echo", args: {x: "{{ steps.work.value }}"}}
          all: {call: "tools:echo", args: {x: "{{ steps.more.value }}"}}
          optional: {when: "{{ extra }}", run: "false"}
          behind: {after: optional, run: "false"}
    """)
    assert states(status, "more") == ["skipped", "succeeded", "succeeded"] and values(status, "all") == [[1, 2]]
    assert only(status, "behind")["message"] == "optional was skipped" and status["state"] == "succeeded"


def test_a_pattern_that_matches_nothing_is_an_empty_sweep_with_a_note(flow):
    flow.write(
        "flow.yaml",
        """
        steps:
          read: {sweep: {f: {glob: "in/*.txt"}}, run: "cat {{ f }} > {{ task.value }}", resources: {time: 1m}}
          all: {call: "tools:echo", args: {x: "{{ steps.read.value }}"}}
        """,
    )
    assert "read: no file matches in/*.txt" in flow.json("plan", "flow.yaml")["notes"]
    assert values(flow.finish(), "all") == [[]]


def test_the_files_of_a_result_are_swept_by_name_and_content_in_any_run(flow):
    text = """
        reuse: true
        params: {second: 2, k: [1]}
        steps:
          split:
            run: mkdir {{ outputs.parts }}; cd {{ outputs.parts }}; echo 1 > x; echo {{ second }} > y
            outputs: {parts: parts}
          part:
            sweep: {p: {glob: "{{ steps.split.parts }}/*"}, i: "{{ k }}"}
            run: echo {{ p.name }}{{ i }} >> ran.log; cat {{ p }} > {{ task.value }}
          twice: {each: part, run: "echo $((2 * $(cat {{ p }}))) > {{ task.value }}"}
    """
    flow.finish(text)
    assert ran(flow) == ["x1", "y1"]
    status = flow.finish(None, "-p", "k=1,2")
    assert values(status, "twice") == [2, 2, 4, 4] and ran(flow) == ["x2", "y2"]
    assert params(status, "twice")[0]["p"].startswith(status["dir"])
    assert values(flow.finish(None, "-p", "second=5"), "twice") == [2, 10] and ran(flow) == ["y1"]
