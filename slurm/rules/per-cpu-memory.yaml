extends: ../etc/site.yaml
memory_flag: mem-per-cpu
