"""How a browser reaches a cluster's dashboard."""

from __future__ import annotations

import getpass
import os
import socket
from dataclasses import dataclass

from hpckit.records.contact import Contact
from hpckit.views import markup


@dataclass(frozen=True)
class Links:
    #: For a browser that can reach the node.
    direct: str
    #: For any other: a command to run beside the browser, and the address that it opens there.
    tunnel: str | None = None
    tunnelled: str | None = None
    #: Under JupyterHub, through jupyter-server-proxy.
    proxied: str | None = None

    @property
    def url(self) -> str:
        return self.proxied or self.tunnelled or self.direct

    def __str__(self) -> str:
        through = f"\n  after, on your own machine: {self.tunnel}" if self.tunnel and not self.proxied else ""
        return f"dashboard: {self.url}{through}"

    def to_html(self) -> markup.Html:
        ways = [markup.link(self.proxied, "open through Jupyter")] if self.proxied else []
        if self.tunnel and self.tunnelled:
            ways.append(
                markup.join("run ", markup.code(self.tunnel), ", then ", markup.link(self.tunnelled, "open it"))
            )
        return markup.join(*(ways or [markup.link(self.direct, "open it")]), separator=", or ")


def links_to(contact: Contact) -> Links:
    page, (host, _, port) = f"status?token={contact.token}", contact.dashboard.rpartition(":")
    hub = os.environ.get("JUPYTERHUB_SERVICE_PREFIX")
    proxied = hub and f"{hub}proxy/{port if host == '127.0.0.1' else contact.dashboard}/{page}"
    if host == "127.0.0.1" and "SSH_CONNECTION" not in os.environ:
        return Links(f"http://{contact.dashboard}/{page}", proxied=proxied)
    tunnel = f"ssh -N -L {port}:{contact.dashboard} {getpass.getuser()}@{socket.getfqdn(socket.gethostname())}"
    return Links(f"http://{contact.dashboard}/{page}", tunnel, f"http://localhost:{port}/{page}", proxied)
