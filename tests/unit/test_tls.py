"""The login node runs this too, since its Python and OpenSSL have the fault."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from hpckit.cluster.processes import security
from hpckit.cluster.tls import write_keys


@pytest.mark.parametrize("side", ["listening", "calling"])
def test_a_dead_peer_breaks_no_other_connection(tmp_path, side):
    write_keys(tmp_path)
    server = security(tmp_path).get_listen_args("scheduler")["ssl_context"]
    client = security(tmp_path).get_connection_args("worker")["ssl_context"]

    def connect():
        near, far = socket.socketpair()
        calling = pool.submit(client.wrap_socket, far)
        ends = [stack.enter_context(end) for end in (server.wrap_socket(near, server_side=True), calling.result())]
        return ends if side == "listening" else ends[::-1]

    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        (to_dead, dead), (healthy, _) = connect(), connect()
        healthy.setblocking(False)
        dead.close()
        with pytest.raises((BrokenPipeError, ssl.SSLEOFError)):
            to_dead.send(b"x")
        with pytest.raises(ssl.SSLWantReadError):
            healthy.recv(1)
