"""Several processes that train one model, over `torch.distributed`."""
