"""Every option of the commands, each declared once. Nothing here imports PyTorch."""
