"""Finds a linear head whose logits only go into a cross entropy, and computes both, with their gradients, in chunks.

The gradients are linear in the loss's own, so the backward pass only scales them.
"""

import torch

from onerank.graph.ir import Graph, Op, Value
from onerank.lower.heads import Head, Replacements, Uses, op_for, replace_matches, require, whole

aten = torch.ops.aten


def chunk_losses(graph: Graph) -> Graph:
    return replace_matches(graph, aten.nll_loss_forward.default, _match)


def _match(uses: Uses, loss: Op) -> Replacements:
    scores, target, class_weights, reduction, ignored = loss.args
    require(class_weights is None and reduction and target.dtype == torch.int64 and len(scores.shape) == 2)
    softmax = uses.maker(whole(scores, scores), aten._log_softmax.default)
    require(softmax.args[1] in (1, -1) and softmax.values[0].shape == scores.shape)
    head = Head.of(uses, softmax.args[0], [softmax])
    uses.require_unwritten(head.operands, head.op, loss)

    backward = aten.nll_loss_backward.default, aten._log_softmax_backward_data.default
    _, first, second = uses.users_are(softmax, loss.target, *backward)
    require(first.args[2:6] == loss.args[1:] and uses.users(first) == [second] and second.args[0] is first.values[0])
    upstream, gradients = first.args[0], head.gradients(uses, second)
    for product in gradients.equals:
        uses.require_unwritten([upstream], first, product)

    wide = [Value((), (), torch.promote_types(head.x.dtype, torch.float32), scores.device) for _ in loss.results]
    arguments = *head.operands, target, reduction, ignored, gradients.wants
    chunked = op_for(loss, torch.ops.onerank.linear_cross_entropy.default, arguments, *wide, *gradients.values)
    casts = [
        op_for(loss, aten._to_copy.default, (source,), result, dtype=result.dtype)
        for source, result in zip(wide, loss.results)
        if isinstance(result, Value)
    ]
    return {loss: [chunked, *casts]} | {
        op: [op_for(op, aten.mul.Tensor, (source, upstream), *op.values)] for op, source in gradients.equals.items()
    }
