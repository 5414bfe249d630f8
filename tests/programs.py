import os
import shutil

import pytest


def needs_program(name):
    """Its path. Without it the test is skipped, except in CI, which installs it."""
    if (path := shutil.which(name) or shutil.which(name, path="/usr/sbin")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path
