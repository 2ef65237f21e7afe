"""Moves parameters into a file, as `snugfit.load` would find them."""

from snugfit.weights.stored_weight import StoredWeight, Weight, replace_contents
from snugfit.weights.tensor_files import open_tensors, write_tensors


def store(parameters, folder, dtype=None):
    parameters, path = list(parameters), folder / "weights"
    write_tensors(path, {str(i): p.detach().to(dtype or p.dtype) for i, p in enumerate(parameters)})
    for name, stored in open_tensors(path).items():
        parameter = parameters[int(name)]
        replace_contents(parameter, StoredWeight(Weight(stored, parameter.dtype)))
    return path
