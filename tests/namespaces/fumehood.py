"""The `fumehood` command, with a launcher that starts sandboxes in namespaces. Everything else is the real thing."""

import sys
from pathlib import Path

from appliance.cli import supervisor
from appliance.cli.main import main

if __name__ == "__main__":
    supervisor.COMMAND = (sys.executable, "-P", __file__)
    if sys.argv[1:] == ["serve", "launcher"]:
        sys.path.append(str(Path(__file__).parents[2]))  # Last, so that an installed Fumehood is the one that runs.
        from appliance.machines import host
        from tests.namespaces.runtime import Namespaces

        host.open_runtime = lambda setting: Namespaces()
    main()
