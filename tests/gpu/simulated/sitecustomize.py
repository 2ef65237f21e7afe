"""With this folder on PYTHONPATH, every Python process has the simulated GPU."""

import simulator

simulator.install()
