"""Finds a linear head whose logits only go into a cross entropy, and computes both, with their gradients, in chunks.

The gradients are linear in the loss's own, so the backward pass only scales them.
"""

import dataclasses

import torch

from onerank.graph.ir import Graph, Op, Value
from onerank.lower.passes.heads import Head, Replacements, Uses, op_for, replace_matches, require, view_of, whole
from onerank.spmd.shards import strides_in_order

aten = torch.ops.aten


def chunk_losses(graph: Graph) -> Graph:
    return replace_matches(graph, aten.nll_loss_forward.default, _match)


def _match(uses: Uses, loss: Op) -> Replacements:
    scores, target, class_weights, reduction, ignored = loss.args
    require(class_weights is None and reduction and target.dtype == torch.int64)
    softmax = uses.maker(whole(scores), aten._log_softmax.default)
    require(softmax.args[1] in (1, -1) and softmax.values[0].shape == scores.shape)
    head = Head.of(uses, softmax.args[0], [softmax])

    backward = aten.nll_loss_backward.default, aten._log_softmax_backward_data.default
    _, first, second = uses.users_are(softmax, loss.target, *backward)
    require(first.args[2:6] == loss.args[1:] and uses.users(first) == [second] and second.args[0] is first.values[0])
    require(first.args[6].base is loss.results[1] and whole(second.args[1]) is softmax.values[0])
    require(second.args[2] in (1, -1))
    upstream, gradients = first.args[0], head.gradients(uses, second)
    for product in gradients.equals:
        uses.require_unwritten([upstream], first, product)
        uses.require_unwritten([target, first.args[6]], loss, product)

    wide = [Value((), (), torch.promote_types(head.x.dtype, torch.float32), scores.device) for _ in loss.results]
    arguments = *head.operands, target, reduction, ignored, gradients.wants
    chunked = op_for(loss, torch.ops.onerank.linear_cross_entropy.default, arguments, *wide, *gradients.values)
    casts = [
        op_for(loss, aten._to_copy.default, (source,), result, dtype=result.dtype)
        for source, result in zip(wide, loss.results)
        if isinstance(result, Value)
    ]
    found = {loss: [chunked, *casts]}
    for op, source in gradients.equals.items():
        if source.base is gradients.values[0]:  # a row of the input's gradient counts unless its label is ignored
            dim = int(source.view is not None and source.view.target is aten.view.default)
            shape, strides = ((*each[:dim], 1, *each[dim:]) for each in (target.shape, target.strides))
            found[op] = _scaled(
                op, source, upstream, view_of(target, shape, strides, aten.unsqueeze.default, dim), ignored
            )
        else:  # the others count if any row does
            total = view_of(wide[1], source.shape, (0,) * len(source.shape), aten.expand.default, list(source.shape))
            found[op] = _scaled(op, source, upstream, total, 0)
    return found


def _scaled(replaced: Op, gradient: Value, upstream: Value, marks: Value, uncounted: int) -> list[Op]:
    """As in eager, an infinite `upstream` gives NaN, but leaves alone the zeros whose `marks` equal `uncounted`.

    None of the ops works on scalars alone, so that they fuse into one kernel.
    """
    product, finite = (dataclasses.replace(replaced.values[0]) for _ in range(2))
    counts = Value(marks.shape, strides_in_order(marks.shape, range(len(marks.shape))), torch.bool, marks.device)
    return [
        op_for(replaced, aten.mul.Tensor, (gradient, upstream), product),
        op_for(replaced, aten.add.Tensor, (product, product), finite, alpha=0),
        op_for(replaced, aten.ne.Scalar, (marks, uncounted), counts),
        op_for(replaced, aten.where.self, (counts, finite, gradient), *replaced.values),
    ]
