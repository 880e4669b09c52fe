# What the runs in ../runs were made from. An edit here needs new ones: see ../make_runs.py.
params:
  data: {type: path, default: data.txt}
  PGPASSWORD: none
steps:
  read:
    run: echo read >> ran; test $HPCKIT_TASK_INDEX = 0; python tool.py {{ inputs.data }} > {{ outputs.x }}
    inputs: {data: "{{ data }}"}
    outputs: {x: x}
  scale:
    sweep: {factor: [1, 2]}
    call: lib:scale
    args: {path: "{{ steps.read.x }}", factor: "{{ factor }}", out: "{{ outputs.parts }}"}
    outputs: {parts: parts}
    checkpoint: true
  note:
    each: scale
    run: echo note >> ran; bash say.sh {{ task.index }} {{ steps.scale.value }} > {{ outputs.x }}
    code: say.sh
    outputs: {x: x}
  gather:
    after: read
    run: echo gather >> ran; cat {{ steps.note.x }} > {{ outputs.x }}
    env: {PGPASSWORD: "{{ PGPASSWORD }}"}
    outputs: {x: x}
