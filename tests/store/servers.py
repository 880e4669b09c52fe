"""A web server, real S3 and SFTP servers, and a link to any of them that breaks. All listen on loopback alone."""

import contextlib
import http.server
import os
import re
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

import pytest

from tests.harness import until

KEYS = {"AWS_ACCESS_KEY_ID": "researcher", "AWS_SECRET_ACCESS_KEY": "only-for-tests"}
LOGIN = ("researcher", "only/for tests")


@contextlib.contextmanager
def serving(server):
    server.daemon_threads = True
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


class Web(http.server.ThreadingHTTPServer):
    """Serves a folder. `answers` are error codes that the next requests get. It stalls at `most` bytes sent."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), lambda *args: _Files(*args, directory=folder))
        self.url, self.ranges, self.answers, self.sent = f"http://127.0.0.1:{self.server_port}", True, [], 0

    most = None

    def handle_error(self, *_):
        """Clients hang up when they have seen enough."""


class _Files(http.server.SimpleHTTPRequestHandler):
    def do_HEAD(self):
        self.send_error(self.server.answers.pop()) if self.server.answers else super().do_HEAD()

    def do_GET(self):
        wanted, file = (
            re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""),
            Path(self.translate_path(self.path)),
        )
        if self.server.answers:
            return self.send_error(self.server.answers.pop())
        if not (wanted and self.server.ranges and file.is_file()):
            return super().do_GET()
        first, whole = int(wanted[1]), file.read_bytes()
        data = whole[first : int(wanted[2]) + 1]
        until(lambda: not self.server.most or self.server.sent + len(data) <= self.server.most, "leave to go on")
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Content-Range", f"bytes {first}-{first + len(data) - 1}/{len(whole)}")
        self.end_headers()
        self.server.sent += len(data)
        return self.wfile.write(data)

    def log_message(self, *_):
        pass


class Link(socketserver.ThreadingTCPServer):
    """Relays to a port. While `drops` lasts, a connection is cut once `after` bytes have gone either way."""

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.port, self.drops, self.after, self.dropped = port, 0, 100_000, 0
        self.url = f"http://127.0.0.1:{self.server_address[1]}"


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.port)) as far:
            back = threading.Thread(target=self.pump, args=(far, self.request), daemon=True)
            back.start()
            self.pump(self.request, far)
            back.join()

    def pump(self, source, sink):
        link, count = self.server, 0
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if (count := count + len(data)) > link.after and link.dropped < link.drops:
                    link.dropped += 1
                    break
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def _program(name, package):
    """From the PATH, or else from conda-forge into the virtual environment."""
    home = Path(sys.prefix) / package.removesuffix("-server")
    if not (program := shutil.which(name) or shutil.which(name, path=home / "bin")):
        if not shutil.which("micromamba"):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}, or micromamba to install it")
        subprocess.run(["micromamba", "create", "-qy", "-p", home, "-c", "conda-forge", package], check=True)
    return program or home / "bin" / name


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def sftp_server(folder):
    """Gives the port of an rclone that serves `folder`/data to LOGIN. The keys `host` and `id` are made in `folder`.

    It keeps each listing that it has read, so a file that is written past it must be there by then.
    """
    paramiko, port = pytest.importorskip("paramiko"), _free_port()
    (folder / "data").mkdir()
    for key in ("host", "id"):
        pair = paramiko.ECDSAKey.generate()
        pair.write_private_key_file(folder / key)
        (folder / f"{key}.pub").write_text(f"{pair.get_name()} {pair.get_base64()}\n")
    command = [_program("rclone", "rclone"), "serve", "sftp", folder / "data", "--addr", f"127.0.0.1:{port}"]
    command += [
        "--user",
        LOGIN[0],
        "--pass",
        LOGIN[1],
        "--key",
        folder / "host",
        "--authorized-keys",
        folder / "id.pub",
    ]

    def ready():
        assert server.poll() is None, (folder / "log").read_text()
        return "listening" in (folder / "log").read_text()

    with (folder / "log").open("w") as log, subprocess.Popen(command, env={"HOME": folder}, stderr=log) as server:
        try:
            until(ready, "rclone to start")
            yield port
        finally:
            server.kill()


@contextlib.contextmanager
def s3_server(folder):
    """Gives the port of a MinIO that has the bucket `bucket`."""
    (folder / "data/bucket").mkdir(parents=True)
    port = _free_port()
    env = {"HOME": str(folder), "MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "PATH": os.environ["PATH"]}
    env |= dict(zip(("MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"), KEYS.values(), strict=True))

    def ready():
        assert server.poll() is None, (folder / "log").read_text()
        with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/minio/health/cluster"):
            return True

    command = [
        _program("minio", "minio-server"),
        "server",
        "--quiet",
        "--address",
        f"127.0.0.1:{port}",
        folder / "data",
    ]
    with (folder / "log").open("w") as log, subprocess.Popen(command, env=env, stdout=log, stderr=log) as server:
        try:
            until(ready, "MinIO to start")
            yield port
        finally:
            server.kill()
