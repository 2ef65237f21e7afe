"""Moves parameters into a file, as `snugfit.load` would find them."""

from snugfit.weights.safetensors_io import open_tensors, write_tensors
from snugfit.weights.stored_weight import StoredWeight, Weight, replace_contents


def store(parameters, folder, dtype=None):
    parameters, path = list(parameters), folder / "weights"
    write_tensors(path, {str(i): p.detach().to(dtype or p.dtype) for i, p in enumerate(parameters)})
    for name, stored in open_tensors(path).items():
        parameter = parameters[int(name)]
        replace_contents(parameter, StoredWeight(Weight(stored, parameter.dtype)))
    return path
