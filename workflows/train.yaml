# Trains a small network to sharpen blurred images, on several nodes, through crashes, hangs and time limits.
# It needs PyTorch and zarr: conda create -n torch -c conda-forge pytorch zarr, and then -p conda=torch.
name: train
reuse: true  # take identical results from your other runs; --no-reuse computes them anew

params:
  conda: {type: str, default: null}  # an environment's name or path; by default the `python` on your PATH
  gpus: 4
  sharded: false     # FSDP in place of DDP
  iterations: 300
  time: 10m          # for each job; training that needs longer goes on in the next

defaults: {workdir: task}  # each task starts in a folder of its own

steps:
  samples:
    call: train_data:make
    args: {out: "{{ outputs.pairs }}"}
    outputs: {pairs: pairs.npy}
    temporary: [pairs]

  data:
    stage: "{{ steps.samples.pairs }}"
    args: {chunks: [64, 2, 24, 24], shards: [256, 2, 24, 24]}

  train:
    run: >
      python train_model.py --data {{ steps.data.store }} --iterations {{ iterations }} --sharded {{ sharded }}
      --checkpoint {{ task.checkpoint }} --out {{ outputs.weights }}
    outputs: {weights: weights.pt}
    conda: "{{ conda }}"
    launch: torch
    resources: {gpus: "{{ gpus }}", time: "{{ time }}"}
    checkpoint: true  # USR1 before the time limit, and at preemption
    stall: 30s        # the longest time with no progress; then the rank that hangs is named
    restarts: 5       # from the last checkpoint, with no new wait in the queue
