"""Has a machine prove itself. Each check is a process of its own, so a crash is only a result."""
