"""What the binding needs to know of a tensor, and the shapes that it takes."""

import math

import torch
from torch import Tensor


def with_adjacent_columns(tensor: Tensor) -> Tensor:
    """Rows may lie any distance apart, but kernels read the elements of a row as one run."""
    if tensor.is_contiguous() or tensor.stride(-1) == 1:
        return tensor
    return tensor.contiguous()


def current_stream(tensor: Tensor) -> int:
    # torch.cuda.current_stream() builds an object, at ten times the cost. Triton makes this call too.
    return torch._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else 0


def flatten_tokens(
    function: str, name: str, tensor: Tensor, tokens: torch.Size, *, rows: bool = True
) -> Tensor:
    """Merges the leading dimensions, which must be `tokens`. With `rows`, one more dimension follows them."""
    if tensor.dim() != len(tokens) + rows or tensor.shape[: len(tokens)] != tokens:
        wanted = ", ".join([*map(str, tokens), *["width"] * rows])
        raise ValueError(f"{function}: {name} must be [{wanted}], got {list(tensor.shape)}")
    return tensor.reshape(math.prod(tokens), *tensor.shape[len(tokens) :])


def real_tokens(function: str, token_mask: Tensor, tokens: torch.Size) -> Tensor:
    """A mask of any type, in which 0 is padding, as flat booleans."""
    return flatten_tokens(function, "token_mask", token_mask, tokens, rows=False).bool()
