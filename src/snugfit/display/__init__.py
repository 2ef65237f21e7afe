"""What a command shows while it works, in a terminal, a log or a notebook."""
