"""All that differs between the processor and a graphics card, behind one interface."""
