# hpckit's site profile for the mini cluster.
version: 1
name: mini
simulated_gpus: true
poll_interval: 2s
