extends: ../etc/site.yaml
account: science
constraint: gpu
max_jobs: 5
