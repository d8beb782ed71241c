"""Google Cloud Storage's JSON API on loopback, as far as gcsfs uses it for Graphwright."""

import base64
import contextlib
import hashlib
import http.server
import json
import threading
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET = "models"


def _md5(content):
    return base64.b64encode(hashlib.md5(content).digest()).decode()


class Gcs(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.uploads = {}, []
        self.states = []
        """What a reader could have seen after each change."""
        self.failure = None
        """A status and a message, with which every request is answered."""
        self.damages = lambda name: False

    def handle_error(self, request, address):
        """gcsfs drops a request whose answer it no longer needs."""

    def describe(self, name):
        content = self.objects[name]
        described = {"name": name, "bucket": BUCKET, "size": str(len(content)), "generation": "1"}
        return described | {"md5Hash": _md5(content), "updated": "2026-01-01T00:00:00.000Z"}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url, store = urlsplit(self.path), self.server
        self.query = dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        bucket, _, name = url.path.partition("/b/")[2].partition("/o")
        name = unquote(name[1:])
        if store.failure:
            self.fail(*store.failure)
        elif bucket != BUCKET or (name and name not in store.objects):
            self.fail(404, "Not found.")
        elif self.command == "POST":
            self.upload(body)
        elif self.command == "DELETE":
            store.objects.pop(name, None)
            store.states.append(dict(store.objects))
            self.answer(204, b"")
        elif self.query.get("alt") == "media":
            first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
            self.answer(200, store.objects[name][int(first) : int(last) + 1 if last else None])
        else:
            self.answer(200, store.describe(name) if name else self.listing())

    do_POST = do_DELETE = do_GET  # noqa: N815

    def listing(self):
        prefix = self.query.get("prefix", "")
        rests = sorted(n[len(prefix) :] for n in self.server.objects if n.startswith(prefix))
        deep = {rest for rest in rests if "/" in rest and self.query.get("delimiter")}
        return {
            "items": [self.server.describe(prefix + rest) for rest in rests if rest not in deep],
            "prefixes": sorted({f"{prefix}{rest.partition('/')[0]}/" for rest in deep}),
        }

    def upload(self, body):
        uploads = self.server.uploads
        if "upload_id" in self.query:
            metadata, content = uploads[int(self.query["upload_id"])]
            content += body
            if self.headers["Content-Range"].endswith("/*"):
                self.answer(308, b"", Range=f"bytes=0-{len(content) - 1}")
            else:
                self.store(metadata, bytes(content))
        elif self.query["uploadType"] == "resumable":
            uploads.append((json.loads(body), bytearray()))
            location = f"{self.server.endpoint}{self.path}&upload_id={len(uploads) - 1}"
            self.answer(200, b"", Location=location)
        else:
            parts = body.split(b"\n" + body.partition(b"\n")[0])
            metadata, content = (part.partition(b"\n\n")[2] for part in parts[:2])
            self.store(json.loads(metadata), content)

    def store(self, metadata, content):
        name, store = metadata["name"], self.server
        content = b"?" + content[1:] if store.damages(name) else content
        if metadata.get("md5Hash", _md5(content)) != _md5(content):
            self.fail(400, "Provided MD5 hash doesn't match calculated MD5 hash.")
        else:
            store.objects[name] = content
            store.states.append(dict(store.objects))
            self.answer(200, store.describe(name))

    def fail(self, status, message):
        self.answer(status, {"error": {"code": status, "message": message}})

    def answer(self, status, body, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def running_gcs():
    with Gcs() as store:
        threading.Thread(target=store.serve_forever, args=[0.05], daemon=True).start()
        yield store
        store.shutdown()
