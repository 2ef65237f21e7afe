"""With this folder on PYTHONPATH, every Python process has the simulated card."""

import card

card.install()
