"""Decodes a tensor of a GGUF file, whose rows are blocks of codes, each with its own scales."""

import gguf
import torch

from snugfit import native
from snugfit.weights.decoded_files import DecodedFile
from snugfit.weights.storage import FileBytes

_COMPILED = frozenset(
    {"Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "MXFP4"}
)
# The gguf package holds several copies of what it unpacks.
_NUMBERS_FOR_NUMPY = 2**17


class GgufBlocks(DecodedFile):
    """`blocks` is a matrix of bytes, with a row for each of the tensor's."""

    def __init__(self, blocks: FileBytes, kind: gguf.GGMLQuantizationType) -> None:
        self._kind, self._sizes = kind, gguf.GGML_QUANT_SIZES[kind]
        rows, row_bytes = blocks.shape
        super().__init__(kind.name, [blocks], rows, row_bytes // self._sizes[1] * self._sizes[0])
        self._is_compiled = kind.name in _COMPILED and bool(native.instruction_sets())
        if not self._is_compiled:
            self.height = max(_NUMBERS_FOR_NUMPY // self.columns, 1)

    def decode(self, rows: slice, out: torch.Tensor) -> None:
        blocks = self.parts[0][rows].read()
        if not self._is_compiled:
            out.copy_(torch.from_numpy(gguf.dequantize(blocks.numpy(), self._kind)))
            return
        fields = (self._kind, *self._sizes, out.numel(), native.TYPES[out.dtype])
        places = (blocks.data_ptr(), out.data_ptr())
        native.run(native.set_for(None), native.Routine.BLOCKS, [*fields, *places])
