# A marine seismic survey: a sweep of shots over a 2-D section, and a plot of what the receivers heard.
#
#   hpckit submit survey.yaml --wait                             a built-in section of folded and faulted layers
#   hpckit submit survey.yaml -p section=vp_marmousi_bi --wait   the Marmousi model of the Institut Français du Pétrole,
#                                                                as it is in github.com/devitocodes/data
name: survey
reuse: true  # take identical results from your other runs; --no-reuse computes them anew

params:
  section: {type: path, default: null}  # raw little-endian float32, one vertical trace after another
  samples: 401                          # to a trace
  cell: 7.5                             # metres between the file's samples
  shots: [2000, 4000, 6000, 8000, 10000]  # metres along the section
  frequency: 10.0
  spacing: 12.5
  duration: 4.0
  device: auto

defaults: {workdir: task}  # each task starts in a folder of its own

steps:
  model:
    call: survey_steps:read_section
    inputs: {section: "{{ section }}"}
    args: {section: "{{ inputs.section }}", samples: "{{ samples }}", cell: "{{ cell }}", out: "{{ outputs.store }}"}
    outputs: {store: model.zarr}
    resources: {time: 5m}

  shot:
    sweep: {x: "{{ shots }}"}
    call: hpckit.apps.wave:simulate
    args:
      model: "{{ steps.model.store }}"
      spacing: "{{ spacing }}"
      frequency: "{{ frequency }}"
      duration: "{{ duration }}"
      free_surface: true
      sources: [[15, "{{ x }}"]]  # depth and distance
      receivers: {from: [15, 0], to: [15, "{{ steps.model.value }}"], count: 481}
      snapshots: 0
      device: "{{ device }}"
      out: "{{ outputs.gather }}"
    outputs: {gather: gather.zarr}
    resources: {gpus: 1, time: 10m}

  plot:
    call: survey_steps:plot
    args: {model: "{{ steps.model.store }}", gathers: "{{ steps.shot.gather }}", out: "{{ outputs.figure }}"}
    outputs: {figure: gathers.png}
    publish: {figure: results/gathers.png}
    resources: {time: 5m}
