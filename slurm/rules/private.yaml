extends: ../etc/site.yaml
update_jobs: false
