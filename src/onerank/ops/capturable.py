"""Which of PyTorch's own operators a CUDA graph can hold."""

import dataclasses
import functools

import torch

from onerank._torch.ops import Operator, traits_of
from onerank.ops import aten
from onerank.ops.definition import Definition

# Their GPU kernels read a value on the host, for a size or a check. One that is missing here fails its capture.
_SYNCHRONIZING = """
    _cdist_backward _ctc_loss _ctc_loss_backward _cudnn_ctc_loss _embedding_bag_backward _embedding_bag_dense_backward
    _grouped_mm _unique _unique2 bincount embedding_renorm equal histc masked_select nonzero pin_memory _pin_memory
    repeat_interleave segment_reduce _segment_reduce_backward unique_consecutive unique_dim unique_dim_consecutive
    cholesky cholesky_inverse cholesky_solve _cholesky_solve_helper geqrf ormqr triangular_solve
"""
_PLAIN_LINEAR_ALGEBRA = ("linalg_cross", "linalg_vector_norm")  # the rest call solvers

# Given a mask among their indices, these count its elements on the host.
TAKE_MASKS, MASKS = ("index", "index_put", "_index_put_impl"), (torch.bool, torch.uint8)


@functools.cache
def definition_of(operator: Operator) -> Definition:
    definition = aten.definition_of(operator)
    if traits_of(operator).namespace != "aten":
        return definition
    name = definition.name
    calls_a_solver = "linalg_" in name and name not in _PLAIN_LINEAR_ALGEBRA
    return dataclasses.replace(definition, is_capturable=not calls_a_solver and name not in _SYNCHRONIZING.split())
