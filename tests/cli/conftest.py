import io
import sys
import warnings

import pytest

from boostr import cli


@pytest.fixture
def run(monkeypatch, capsys, threads):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["boostr", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        capsys.readouterr()
        with warnings.catch_warnings(), pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code, *capsys.readouterr()

    return run
