"""All that differs between the CPU and a GPU, behind one interface."""
