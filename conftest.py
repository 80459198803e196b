pytest_plugins = ["planbench.plugin"]
