extends: ../etc/site.yaml
gpu_flag: none
memory_flag: none
submit_from_nodes: false
