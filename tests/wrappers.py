"""Small wrapper subclasses, for tests."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten


def shell(cls, like, dtype=None, **options):
    layout = {"strides": like.stride(), "storage_offset": like.storage_offset(), "device": like.device}
    return torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=dtype or like.dtype, **layout, **options)


class Both(torch.Tensor):
    """Every op is done to each of two tensors."""

    def __new__(cls, left, right):
        return shell(cls, left)

    def __init__(self, left, right):
        self.left, self.right = left, right

    def __repr__(self):
        return f"Both({self.left}, {self.right})"

    def __tensor_flatten__(self):
        return ["left", "right"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, *_):
        return cls(inner["left"], inner["right"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        left, right = (
            op(*given[0], **given[1])
            for side in ("left", "right")
            for given in [tree_map_only(cls, lambda each, side=side: getattr(each, side), (args, kwargs or {}))]
        )
        if op._schema.is_mutable:
            return None if left is None else args[0]
        rights = iter(tree_leaves(right))
        return tree_map_only(torch.Tensor, lambda each: cls(each, next(e for e in rights if e is not None)), left)


class Rounded(torch.Tensor):
    """It stands for `codes * scale`, with a scale for each row. Ops see those floats."""

    levels = 127

    def __new__(cls, codes, scale, note=None):
        return shell(cls, codes, scale.dtype)

    def __init__(self, codes, scale, note=None):
        self.codes, self.scale, self.note = codes, scale, note

    @classmethod
    def of(cls, x, note=None):
        scale = (x.abs().amax(-1, keepdim=True) + 1e-6) / cls.levels
        return cls((x / scale).round().to(torch.int8), scale, note)

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.note

    @classmethod
    def __tensor_unflatten__(cls, inner, note, *_):
        return cls(inner["codes"], inner["scale"], note)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        first = args[0]
        if op is aten.detach.default or (op is aten.view.default and tuple(args[1]) == first.shape):
            return cls(first.codes.detach(), first.scale.detach(), first.note)
        if op is aten.copy_.default and isinstance(first, cls):
            new = cls.of(args[1] + 0)
            first.codes.copy_(new.codes), first.scale.copy_(new.scale)
            return first
        return op(*tree_map_only(cls, lambda each: each.codes * each.scale, args), **kwargs or {})


def both(*shape):
    return Both(torch.randn(shape), torch.randn(shape))
