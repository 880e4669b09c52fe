# Molecular dynamics with GROMACS: the density and self-diffusion of three liquids, against temperature.
# It needs matplotlib, and `gmx` on the PATH: conda install -c conda-forge gromacs
# A fourth system is broken on purpose. Its tasks fail, and the plot is made without it.
name: md
reuse: true  # take identical results from your other runs; --no-reuse computes them anew

params:
  temperatures: [120, 130, 140]  # K
  replicas: 3
  timesteps: 20000  # of 10 fs
  time: 10m         # for each job; a simulation that needs longer goes on in the next

defaults: {workdir: task, resources: {time: "{{ time }}"}}

steps:
  build:
    call: md_steps:build
    args: {out: "{{ outputs.systems }}"}
    outputs: {systems: systems}

  simulate:
    sweep:
      system: {glob: "{{ steps.build.systems }}/*.gro"}
      T: "{{ temperatures }}"
      replica: {range: "{{ replicas }}"}
    max_tasks: 100
    inputs: {mdp: {template: md_npt.mdp}}
    run: |
      gmx grompp -f {{ inputs.mdp }} -c {{ system }} -p {{ steps.build.systems }}/{{ system.stem }}.top -o md.tpr
      gmx mdrun -deffnm md -ntmpi 1 -cpi {{ task.checkpoint }}/md.cpt -cpo {{ task.checkpoint }}/md.cpt
    checkpoint: {signal: TERM}  # on which mdrun writes md.cpt and stops
    outputs: {tpr: md.tpr, energy: md.edr, trajectory: md.xtc, log: md.log}
    temporary: [trajectory]

  measure:  # after the first 20 ps, in which the lattice melts
    each: simulate
    run: |
      density=$(gmx energy -f {{ steps.simulate.energy }} -b 20 <<< Density | awk '/^Density/ {print $2}')
      gmx msd -f {{ steps.simulate.trajectory }} -s {{ steps.simulate.tpr }} -b 20 -maxtau 20 -sel all -o msd.xvg
      diffusion=$(grep -oP 'D\[.*\] = *\K\S+' msd.xvg)
      echo "{\"density\": $density, \"diffusion\": $diffusion}" > {{ task.value }}

  average:
    each: measure
    by: [system, T]
    tolerate: true
    call: md_steps:average
    args: {replicas: "{{ steps.measure.value }}"}

  plot:
    tolerate: 25%  # one system of the four
    call: md_steps:plot
    args: {points: "{{ steps.average.params }}", averages: "{{ steps.average.value }}", out: "{{ outputs.figure }}"}
    outputs: {figure: liquids.png}
    publish: {figure: results/liquids.png}
