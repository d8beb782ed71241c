"""What stands between a client and a server in a cluster: a proxy and a name server."""

import contextlib
import select
import socket
import socketserver
import struct
import subprocess
import threading


@contextlib.contextmanager
def _serving(server):
    server.daemon_threads = True
    server.address = f"127.0.0.1:{server.server_address[1]}"
    with server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def proxy(backend, *, idle_seconds=None, is_http=False):
    """Passes each connection on to `backend`, and hangs up on one that is idle.

    With `is_http` it takes CONNECT for any host. `sent` has all that clients sent.
    """

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            if is_http:
                self.request.recv(4096)
                self.request.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
            host, port = backend.split(":")
            with contextlib.suppress(OSError), socket.create_connection((host, port)) as far:
                other = {self.request: far, far: self.request}
                while ready := select.select(list(other), [], [], idle_seconds)[0]:
                    if not (data := ready[0].recv(1 << 16)):
                        return
                    server.sent += data * (ready[0] is self.request)
                    other[ready[0]].sendall(data)

    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay)
    server.sent = b""
    return _serving(server)


def make_certificate(folder, name):
    """A self-signed one for 127.0.0.1, and its key."""
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run(command, check=True, capture_output=True)
    return cert, key


def name_server(hosts):
    """Answers any name with the IPv4 addresses that are in `hosts` at the time."""

    class Answer(socketserver.BaseRequestHandler):
        def handle(self):
            query, sock = self.request
            question = query[12 : query.index(b"\0", 12) + 5]
            found = list(hosts) if question[-4:-2] == b"\0\1" else []
            head = query[:2] + struct.pack("!5H", 0x8180, 1, len(found), 0, 0)
            record = struct.pack("!3HIH", 0xC00C, 1, 1, 0, 4)
            records = b"".join(record + socket.inet_aton(host) for host in found)
            sock.sendto(head + question + records, self.client_address)

    return _serving(socketserver.UDPServer(("127.0.0.1", 0), Answer))
