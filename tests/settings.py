"""Settings for tests that run Django in their own process: a scratch data folder, and a database in a file."""

import atexit
import shutil
import tempfile
from pathlib import Path

from appliance.layout import Layout
from webui.settings import *  # noqa: F403
from webui.settings import DATABASES

LAYOUT = Layout(Path(tempfile.mkdtemp(prefix="fumehood-test-")))
LAYOUT.create()
atexit.register(shutil.rmtree, LAYOUT.root, ignore_errors=True)

DATABASES["default"].update(NAME=LAYOUT.database, TEST={"NAME": LAYOUT.database})
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
