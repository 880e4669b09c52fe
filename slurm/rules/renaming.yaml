extends: ../etc/site.yaml
