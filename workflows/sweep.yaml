# A sweep, a step for each of its tasks, and a step that gathers them. It needs no GPU and no extra.
name: sweep
reuse: true  # take identical results from your other runs; --no-reuse computes them anew

params:
  samples: 200000

defaults: {workdir: task}  # each task starts in a folder of its own

steps:
  estimate:
    sweep: {seed: {range: 12}}
    call: sweep_steps:estimate_pi  # sweep_steps.py, beside this file
    args: {seed: "{{ seed }}", samples: "{{ samples }}"}
    resources: {time: 1m}
    retries: 1

  record:
    each: estimate
    run: echo "seed {{ seed }} gives {{ steps.estimate.value }}" > {{ outputs.line }}
    outputs: {line: line.txt}

  summary:
    run: cat {{ steps.record.line }} | tee {{ outputs.report }}
    outputs: {report: report.txt}
