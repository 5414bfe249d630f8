import re

import pytest

from asgi_admission.cli import main
from tests.processes import ROOT


def test_the_version_is_the_projects(capfd):
    version = re.search(r'^version = "(.+)"', (ROOT / "pyproject.toml").read_text(), re.M)[1]
    with pytest.raises(SystemExit) as ended:
        main(["--version"])
    assert (ended.value.code, capfd.readouterr().out) == (0, f"asgi-admission {version}\n")
