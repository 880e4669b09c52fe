# One image for every host of the mini cluster. `slurm/cluster up` assembles its build context.
ARG BASE
FROM ${BASE}

RUN printf '#!/bin/sh\nexit 101\n' > /usr/sbin/policy-rc.d && chmod +x /usr/sbin/policy-rc.d \
 && mkdir -p /usr/share/man/man1 && apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      slurmctld slurmd slurmdbd slurm-client slurm-wlm-basic-plugins slurm-wlm-mysql-plugin munge mariadb-server \
      openmpi-bin libpmix-dev environment-modules cron python3-venv ca-certificates git procps iproute2 less nano \
      mount tzdata \
 && (! apt-cache show promtool >/dev/null 2>&1 || apt-get install -y --no-install-recommends promtool) \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb

RUN useradd --create-home --uid 1000 --shell /bin/bash researcher \
 && useradd --create-home --uid 1001 --shell /bin/bash stranger \
 && install -d -m 1777 /shared

# Only the dependencies are installed for good: the checkout is mounted over /opt/hpckit. That mount is read-only,
# so byte code is kept in a folder of its own.
COPY setup.cfg host-ca.crt /opt/hpckit/
RUN cd /opt/hpckit && mkdir hpckit && touch hpckit/__init__.py README.md LICENSE \
 && printf '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n' > pyproject.toml \
 && python3 -m venv /opt/venv \
 && cat /etc/ssl/certs/ca-certificates.crt >> host-ca.crt \
 && echo 'import sys; sys.pycache_prefix = "/var/cache/python"' > "$(echo /opt/venv/lib/*/site-packages)/0-cache.pth" \
 && PIP_CERT=$PWD/host-ca.crt /opt/venv/bin/pip install --no-cache-dir --no-compile \
      --config-settings editable_mode=compat -e '.[cuda13,mpi,nvidia,test]' \
 && (/opt/venv/bin/python -m compileall -qq -j0 -x '/tests?/' /opt/venv/lib /usr/lib/python3.* || true) \
 && chown -R researcher /var/cache/python && rm -rf /opt/hpckit/*

ENV PATH=/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8
RUN echo 'PATH=/opt/venv/bin:$PATH' > /etc/profile.d/venv.sh && ln -s /opt/venv/bin/hpckit /usr/local/bin/
