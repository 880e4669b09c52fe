# Each night: add the velocity models that have arrived to one store, simulate a shot in the newest, and render it.
#
#   hpckit schedule add nightly.yaml --cron "0 2 * * *" --if-changed --keep 7 --max-gpu-hours 50
#
# With --if-changed, a night on which no file has arrived or changed costs nothing. A file may be deleted once it is in
# the archive.
name: nightly
reuse: true  # take identical results from your other runs; --no-reuse computes them anew

params:
  incoming: {type: path, default: incoming}  # holds .npy or .nc models, all on one grid
  archive: archive.zarr
  grid: 128
  timesteps: 400
  gpus: 2

defaults: {workdir: task}  # each task starts in a folder of its own

steps:
  collect:
    stage: "{{ incoming }}/*.n*"
    args: {append: time, destination: "{{ archive }}"}  # it outlasts the runs
    resources: {memory: 2GiB, time: 15m}

  model:
    call: nightly_steps:take_newest
    args: {archive: "{{ steps.collect.store }}", due: "{{ run.due }}", out: "{{ outputs.store }}"}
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
