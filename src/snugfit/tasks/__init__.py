"""What a model can be trained for. Each task is one module, behind `base.Task`."""
