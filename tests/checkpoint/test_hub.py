"""Downloads, against a small hub on the loopback address."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import boostr
import ggufs
import tiny

COMMIT = "a" * 40
# The hub's client reads its settings when it is imported, so the loads run in another process.
LOADER = """
import sys, boostr
for line in sys.stdin:
    name, *revision = line.split()
    try:
        model = boostr.load(name, revision=revision[0] if revision else None)
        print("ok", model.generation_config, bool(model.tokenizer.chat_template), flush=True)
    except boostr.CheckpointError as error:
        print(error, flush=True)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files = self.server.ggufs if "/us/packed" in self.path else self.server.files
        name = self.path.partition("/resolve/")[2].partition("/")[2]
        if self.server.down:
            self.close_connection = True
        elif "/absent" in self.path:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/v9" in self.path:
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif self.path.startswith("/api/"):
            listing = dict(id="us/tiny", sha=COMMIT, siblings=[{"rfilename": f} for f in files])
            self.reply(200, json.dumps(listing).encode(), {})
        elif "/gated" in self.path:
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            self.server.asked.add(name)
            tag = hashlib.sha256(files[name]).hexdigest()
            self.reply(200, files[name], {"X-Repo-Commit": COMMIT, "ETag": f'"{tag}"'})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    boostr.save(tiny.talker(), folder / "model")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in (folder / "model").iterdir()}
        server.files |= {"pytorch_model.bin": b"a second copy", "model.onnx": b"a third"}
        packed = ggufs.saved(tiny.talker(), folder).read_bytes()
        server.ggufs = {"q/tiny.gguf": packed, "other.gguf": b"a second copy", "README.md": b""}
        server.asked, server.down = set(), False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(folder),
        }
        environment |= {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        with subprocess.Popen([sys.executable, "-c", LOADER], env=environment, **pipes) as loader:

            def load(line, down=False):
                server.down = down
                print(line, file=loader.stdin, flush=True)
                return loader.stdout.readline()

            server.load = load
            yield server
        server.shutdown()


def test_a_gguf_file_is_downloaded_alone_and_then_loads_offline(hub):
    hub.asked.clear()
    want = "ok {'bos_token_id': 1, 'eos_token_id': 2} True\n"
    assert hub.load(name := "us/packed/q/tiny.gguf") == hub.load(name, down=True) == want
    assert hub.asked == {"q/tiny.gguf"}


def test_only_what_is_needed_is_downloaded_and_it_then_loads_offline(hub):
    hub.asked.clear()
    assert hub.load("us/tiny") == hub.load("us/tiny", down=True) == "ok {'eos_token_id': 2} True\n"
    assert hub.asked == hub.files.keys() - {"pytorch_model.bin", "model.onnx"}


@pytest.mark.parametrize(
    ("line", "down", "words"),
    [
        ("us/gated", False, ["us/gated is gated", "hf auth login"]),
        ("us/absent", False, ["us/absent", "check the name"]),
        ("us/packed", False, ["other.gguf, q/tiny.gguf", "as in us/packed/other.gguf"]),
        ("us/packed/x.gguf", False, ["us/packed has no x.gguf", "other.gguf, q/tiny.gguf"]),
        ("us/tiny v9", False, ["no revision 'v9'"]),
        ("us/new", True, ["cannot reach the hub for us/new", "connection"]),
    ],
)
def test_a_failure_says_which_it_is_and_what_to_do(hub, line, down, words):
    message = hub.load(line, down)
    assert [word for word in words if word not in message] == []
