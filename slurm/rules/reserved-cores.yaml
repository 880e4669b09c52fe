extends: ../etc/site.yaml
threads_per_core: 1
