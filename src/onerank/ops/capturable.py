"""Which of PyTorch's own operators a CUDA graph can hold."""

import dataclasses
import functools

import torch

from onerank._torch.ops import Operator, traits_of
from onerank.ops import aten
from onerank.ops.definition import Definition

# Their GPU kernels read a value on the host, for a size or a check. One that is missing here fails its capture.
_SYNCHRONIZING = """
    _cholesky_solve_helper _ctc_loss _ctc_loss_backward _cudnn_ctc_loss _grouped_mm _local_scalar_dense _pin_memory
    _segment_reduce_backward _unique _unique2 allclose bincount cholesky cholesky_inverse cholesky_solve
    embedding_renorm equal geqrf histc index_fill.int_Tensor isin linspace.Scalar_Tensor linspace.Tensor_Scalar
    linspace.Tensor_Tensor logspace.Scalar_Tensor logspace.Tensor_Scalar logspace.Tensor_Tensor masked_fill.Tensor
    masked_scatter_backward masked_select mode nonzero ormqr pin_memory repeat_interleave segment_reduce
    triangular_solve unique_consecutive unique_dim unique_dim_consecutive
"""
_PLAIN_LINEAR_ALGEBRA = ("linalg_cross", "linalg_vector_norm")  # the rest call solvers

# Given a mask among their indices, these count its elements on the host.
TAKE_MASKS, MASKS = ("index", "index_put", "_index_put_impl"), (torch.bool, torch.uint8)


@functools.cache
def definition_of(operator: Operator) -> Definition:
    definition = aten.definition_of(operator)
    if traits_of(operator).namespace != "aten":
        return definition
    name, overload = definition.name, traits_of(operator).name.rpartition(".")[2]
    calls_a_solver = "linalg_" in name and name not in _PLAIN_LINEAR_ALGEBRA
    synchronizes = not {name, f"{name}.{overload}"}.isdisjoint(_SYNCHRONIZING.split())
    return dataclasses.replace(definition, is_capturable=not calls_a_solver and not synchronizes)
