# A seismic shot in a 3-D velocity model, simulated across GPU nodes and rendered as a movie.
#
#   hpckit submit wave.yaml --wait                           the built-in salt dome
#   hpckit submit wave.yaml -p model=vp.nc -p gpus=8 --wait  your own 2-D or 3-D model: .npy, netCDF or Zarr
name: wave
reuse: true  # take identical results from your other runs; --no-reuse computes them anew

params:
  model: {type: path, default: null}
  variable: null  # the model's velocity array, if its file holds several
  units: null     # those that its file lacks or misspells, as in depth=km,vp=km/s
  grid: 128       # cells along each edge
  timesteps: 400
  gpus: 2
  device: auto    # cuda or cpu; auto takes the GPUs where they are real

defaults: {workdir: task}  # each task starts in a folder of its own

steps:
  model:
    call: hpckit.apps.wave:prepare_model
    inputs: {model: "{{ model }}"}
    args: {model: "{{ inputs.model }}", variable: "{{ variable }}", units: "{{ units }}", out: "{{ outputs.store }}"}
    outputs: {store: model.zarr}
    resources: {memory: 2GiB, time: 15m}

  simulate:
    call: hpckit.apps.wave:simulate
    args:
      model: "{{ steps.model.store }}"
      variable: "{{ variable }}"
      units: "{{ units }}"
      grid: "{{ grid }}"
      timesteps: "{{ timesteps }}"
      device: "{{ device }}"
      out: "{{ outputs.field }}"
    outputs: {field: field.zarr}
    launch: dask
    checkpoint: true
    resources: {gpus: "{{ gpus }}", time: 30m}

  render:
    call: hpckit.apps.render:render_movie
    args:
      field: "{{ steps.simulate.field }}"
      cut: y  # take away the near half, to show the wavefronts inside the first
      range: follow
      device: "{{ device }}"
      frames: "{{ outputs.frames }}"
      out: "{{ outputs.movie }}"
    outputs: {frames: frames, movie: movie.mp4}
    launch: dask
    checkpoint: true
    resources: {gpus: "{{ gpus }}", time: 30m}
