"""`boostr serve` in a process of its own."""

import http.client
import os
import re
import signal
import subprocess
import sys

import pytest

import boostr
import tiny
from boostr import cli

MODEL = str(tiny.ROOT / "weights/tiny-mamba2")


def test_sigterm_lets_a_running_answer_end():
    command = [sys.executable, "-m", "boostr", "serve", "--model", MODEL, "--port", "0"]
    environment = os.environ | {"BOOSTR_API_KEY": "secret"}
    with subprocess.Popen(
        [*command, "--threads", "1"], stderr=subprocess.PIPE, text=True, env=environment
    ) as server:
        try:
            line = server.stderr.readline()
            port = re.fullmatch(r"Serving tiny-mamba2 at http://127.0.0.1:(\d+)/v1\n", line)
            assert port, line
            link = http.client.HTTPConnection("127.0.0.1", int(port[1]))
            body = '{"prompt": "ROMEO:", "max_tokens": 1000, "ignore_eos": true, "stream": true}'
            for key, status in ("wrong", 401), ("secret", 200):
                link.close()
                link.request("POST", "/v1/completions", body, {"x-api-key": key})
                response = link.getresponse()
                assert response.status == status
            server.send_signal(signal.SIGTERM)
            rest = response.read()
            assert b'"finish_reason":"length"' in rest and rest.endswith(b"data: [DONE]\n\n")
            assert server.wait(60) == 0 and server.stderr.read() == ""
        finally:
            server.kill()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--adapter folder", "NAME=PATH"),
        ("--adapter a=b --adapter a=c", "twice"),
        ("--chat-template absent.jinja", "absent.jinja"),
        ("--allow-origin *", "one origin"),
        ("--port 0 --name a --adapter a=b", "own name"),
    ],
)
def test_bad_flags_get_a_message(flags, cause, monkeypatch, capsys, threads):
    monkeypatch.setattr(sys, "argv", ["boostr", "serve", "--model", MODEL, *flags.split()])
    with pytest.raises(SystemExit) as exit:
        cli.main()
    assert exit.value.code == 1 and cause in capsys.readouterr().err


def test_a_gguf_file_is_served_with_another_template(tmp_path, monkeypatch, threads):
    boostr.save(boostr.load(MODEL), file := tmp_path / "model.gguf")
    (template := tmp_path / "own.jinja").write_text("Q: {{ messages[-1].content }} A:")
    prompts = []

    def opened(_, service):
        done = service.engine.generate("Why?", max_new_tokens=1)
        prompts.append(service.model.tokenizer.decode(done.prompt_tokens))
        raise KeyboardInterrupt

    monkeypatch.setattr("boostr.server.listener.Listener.open", opened)
    flags = ["--model", str(file), "--port", "0", "--chat-template", str(template)]
    monkeypatch.setattr(sys, "argv", ["boostr", "serve", *flags])
    with pytest.raises(SystemExit):
        cli.main()
    assert prompts == ["Q: Why? A:"]
