extends: ../etc/site.yaml
account: science
