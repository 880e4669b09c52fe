# A 3-D lattice-Boltzmann flow on hpckit's domain decomposition, checked against an exact solution of Navier-Stokes.
name: flow
reuse: true  # take identical results from your other runs; --no-reuse computes them anew

params:
  cells: 32  # along each edge
  timesteps: 240
  workers: 2

defaults: {workdir: task}  # each task starts in a folder of its own

steps:
  simulate:
    call: flow_lattice:simulate
    args: {cells: "{{ cells }}", timesteps: "{{ timesteps }}", out: "{{ outputs.field }}"}
    outputs: {field: field.zarr}
    launch: dask
    checkpoint: true
    resources: {processes: "{{ workers }}", cpus: 1, time: 20m}

  check:
    call: flow_lattice:check
    args: {field: "{{ steps.simulate.field }}"}
    resources: {time: 5m}

  render:  # needs the extra `apps`
    call: hpckit.apps.render:render_movie
    args: {field: "{{ steps.simulate.field }}", variable: speed, opacity: shells, orbit: 90, out: "{{ outputs.movie }}"}
    outputs: {movie: movie.mp4}
    resources: {time: 10m}
