"""Downloads, against a small hub on the loopback address."""

import hashlib
import json
import os
import re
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
import os, sys, boostr
for line in sys.stdin:
    name, *revision = line.split()
    try:
        quant = "int8" if name.endswith("-int8") else None
        model = boostr.load(name, quant=quant, revision=revision[0] if revision else None)
        if name.endswith("/adapter"):
            name = model.metadata.origin.name
        elif "/quants" in name:
            boostr.add_lora(model)
            boostr.save_adapter(model, f"{os.environ['HF_HOME']}/adapter")
        if "/quants" in name:
            print(model.metadata.origin.name, model.metadata.origin.revision, flush=True)
            continue
        print("ok", model.generation_config, bool(model.tokenizer.chat_template), flush=True)
    except boostr.CheckpointError as error:
        print(error, flush=True)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files = self.server.ggufs if "/us/packed" in self.path else self.server.files
        files = self.server.quants if "/quants" in self.path else files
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


def halves(path, stem):
    """Yield the names and the contents of a file's two parts."""
    names = [*ggufs.types(path)]
    for number in 0, 1:
        keys = {"split.no": number, "split.count": 2, "split.tensors.count": len(names)}
        own = names[number::2]
        part = ggufs.edited(path, keys, lambda name, *rest, own=own: name in own and rest)
        yield f"{stem}-0000{number + 1}-of-00002.gguf", part.read_bytes()


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    boostr.save(tiny.talker(), folder / "model")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in (folder / "model").iterdir()}
        server.files |= {"pytorch_model.bin": b"a second copy", "model.onnx": b"a third"}
        packed = ggufs.saved(tiny.talker(), folder).read_bytes()
        server.ggufs = {"q/tiny.gguf": packed, "other.gguf": b"a second copy", "README.md": b""}
        server.quants = dict.fromkeys(["m-BF16.gguf", "m-F16.gguf", "m-Q4_K_M.gguf"], packed)
        server.quants |= {"config.json": b"{}", "mmproj-F16.gguf": b"", "m-Q8_0.gguf": b""}
        parts = halves(folder / "model.gguf", "m-UD-Q4_K_XL")
        server.quants |= {f"UD-Q4_K_XL/{name}": content for name, content in parts}
        server.home = folder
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
    ("name", "files"),
    [
        ("us/quants1.gguf:f16", ["m-F16.gguf"]),
        ("hf.co/us/quants2:BF16", ["m-BF16.gguf"]),
        ("hf://us/quants8/m-F16.gguf", ["m-F16.gguf"]),
        ("https://hf.co/us/quants9/resolve/main/m-F16.gguf?download=true", ["m-F16.gguf"]),
        ("hf.co/us/quants10/blob/v1/m-F16.gguf v1", ["m-F16.gguf"]),
        ("us/quants3", ["m-Q4_K_M.gguf"]),
        ("us/quants4:latest v1", ["m-Q4_K_M.gguf"]),
        (
            "us/quants5:UD-Q4_K_XL",
            [f"UD-Q4_K_XL/m-UD-Q4_K_XL-0000{n}-of-00002.gguf" for n in (1, 2)],
        ),
    ],
)
def test_a_tag_downloads_its_files_alone_and_an_adapter_reopens_them(hub, name, files):
    hub.asked.clear()
    repository, revision = re.search(r"us/[\w.]+", name)[0], name.partition(" ")[2] or None
    want = f"{repository}/{files[0]} {revision}\n"
    assert hub.load(name) == hub.load(name, down=True) == want
    assert hub.load(f"{hub.home}/adapter") == hub.load(f"{hub.home}/adapter", down=True) == want
    assert hub.asked == set(files)


def test_another_quant_suggests_the_file_that_has_it(hub, monkeypatch, tmp_path):
    held = ggufs.saved(boostr.quantize(ggufs.model(), "int4"), tmp_path).read_bytes()
    monkeypatch.setattr(hub, "quants", dict.fromkeys(["m-Q4_K_M.gguf", "m-Q8_0.gguf"], held))
    assert "name us/quants-int8:Q8_0" in hub.load("us/quants-int8")


def test_offline_a_tag_that_was_not_downloaded_lists_those_that_were(hub):
    hub.load("us/quants6:BF16")
    message = hub.load("us/quants6:F16", down=True)
    assert "cannot reach the hub" in message and "tag F16, only m-BF16.gguf" in message
    assert "cannot reach the hub" in hub.load("us/quants6:BF16 v2", down=True)


def test_a_repository_with_weights_of_its_own_needs_a_tag_for_its_gguf_file(hub, monkeypatch):
    monkeypatch.setattr(hub, "quants", hub.quants | hub.files)
    assert hub.load("us/quants7") == "us/quants7 None\n"
    assert hub.load("us/quants7:q4_k_m") == "us/quants7/m-Q4_K_M.gguf None\n"
    hub.load("us/quants11:q4_k_m")
    assert "has no" in hub.load("us/quants11", down=True)


@pytest.mark.parametrize(
    ("line", "down", "words"),
    [
        ("us/gated", False, ["us/gated is gated", "hf auth login"]),
        ("us/absent", False, ["us/absent", "check the name"]),
        ("us/quants:Q4_K", False, ["tag Q4_K.", "of-00002.gguf, m-BF16.gguf", "quants:UD-Q4_K_XL"]),
        ("us/tiny:Q4_K_M", False, ["us/tiny has no GGUF file for the tag Q4_K_M", "--quant"]),
        ("hf.co/us/quants/blob/v1/m-F16.gguf", False, ["revision v1", "--revision"]),
        ("us/packed/x.gguf", False, ["us/packed has no x.gguf", "other.gguf, q/tiny.gguf"]),
        ("us/tiny v9", False, ["no revision 'v9'"]),
        ("us/new", True, ["cannot reach the hub for us/new", "connection"]),
    ],
)
def test_a_failure_says_which_it_is_and_what_to_do(hub, line, down, words):
    message = hub.load(line, down)
    assert [word for word in words if word not in message] == []
