# The mini Slurm cluster. Start it with `slurm/cluster up`, which builds the image and sets these variables.
version: "2.4"

x-host: &host
  image: ${HPCKIT_IMAGE:?start the cluster with slurm/cluster up}
  init: true
  stop_grace_period: 1s
  # A name outside the cluster takes 10 s to fail, and Slurm's daemons look up 0.0.0.0 at every start.
  extra_hosts: ["any-address:0.0.0.0"]
  dns: [127.0.0.1]
  dns_opt: ["timeout:1", "attempts:1"]
  environment:
    CLUSTER_TOPOLOGY: ${HPCKIT_TOPOLOGY:-tree}
    CLUSTER_CGROUPS: ${HPCKIT_CGROUPS:-off}
    CLUSTER_CONFIG: ${HPCKIT_CONFIG:-}
  networks: [cluster]
  volumes:
    - .:/opt/hpckit:ro
    - shared:/shared
    - home:/home

x-node: &node
  <<: *host
  command: [/opt/hpckit/slurm/boot, node]
  # slurmd makes cgroups and namespaces. That needs this capability, but no privileged container.
  cap_add: [SYS_ADMIN]
  security_opt: ["apparmor:unconfined"]
  shm_size: 1g

services:
  controller:
    <<: *host
    container_name: hpckit-controller
    hostname: controller
    command: [/opt/hpckit/slurm/boot, controller]
  login:
    <<: *host
    container_name: hpckit-login
    hostname: login
    command: [/opt/hpckit/slurm/boot, login]
  gpu01: {<<: *node, container_name: hpckit-gpu01, hostname: gpu01}
  gpu02: {<<: *node, container_name: hpckit-gpu02, hostname: gpu02}
  gpu03: {<<: *node, container_name: hpckit-gpu03, hostname: gpu03}
  gpu04: {<<: *node, container_name: hpckit-gpu04, hostname: gpu04}

networks:
  cluster:
    internal: true

volumes:
  shared:
  home:
