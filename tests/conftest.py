pytest_plugins = ["tests.accounts", "tests.system.fixtures"]
