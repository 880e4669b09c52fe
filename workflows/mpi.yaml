# An MPI program with one rank for each GPU, in network order. It needs mpi4py.
# Where Slurm's default is not the MPI plugin that your library needs, set `mpi` in the site profile.
name: mpi
reuse: true  # take identical results from your other runs; --no-reuse computes them anew

params:
  gpus: 8

defaults: {workdir: task}  # each task starts in a folder of its own

steps:
  ring:
    call: mpi_ring:main
    args: {out: "{{ outputs.ranks }}"}
    outputs: {ranks: ranks.json}
    launch: ranks
    resources: {gpus: "{{ gpus }}", time: 5m}
