# Each night: take the newest velocity model that has arrived in a folder, stage it, simulate a shot, and render it.
#
#   hpckit schedule add nightly.yaml --cron "0 2 * * *" --if-changed --keep 7 --max-gpu-hours 50
#
# With --if-changed, a night on which no file has arrived or changed costs nothing.
name: nightly
reuse: true  # take identical results from your other runs; --no-reuse computes them anew

params:
  incoming: {type: path, default: incoming}  # holds .npy or .nc models
  grid: 128
  timesteps: 400
  gpus: 2

steps:
  model:
    call: nightly_steps:stage_newest
    inputs: {models: "{{ incoming }}/*.n*"}
    args: {pattern: "{{ inputs.models }}", due: "{{ run.due }}", out: "{{ outputs.store }}"}
    outputs: {store: model.zarr}
    resources: {memory: 2GiB, time: 15m}

  simulate:
    call: hpckit.apps.wave:simulate
    args: {model: "{{ steps.model.store }}", grid: "{{ grid }}", timesteps: "{{ timesteps }}", out: "{{ outputs.field }}"}
    outputs: {field: field.zarr}
    launch: dask
    checkpoint: true
    retries: 1
    resources: {gpus: "{{ gpus }}", time: 30m}

  render:
    call: hpckit.apps.render:render_movie
    args: {field: "{{ steps.simulate.field }}", frames: "{{ outputs.frames }}", out: "{{ outputs.movie }}"}
    outputs: {frames: frames, movie: movie.mp4}
    launch: dask
    retries: 1
    resources: {gpus: "{{ gpus }}", time: 30m}
