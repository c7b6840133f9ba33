"""Takes apart a float32 cross entropy of narrower logits, where no head lets it run in chunks.

Its float32 scores then never go to memory: `recompute` keeps the logits and two numbers a row in their place.
"""

import dataclasses
from typing import Any

import torch

from onerank.graph.ir import Graph, Op, Phase, Value
from onerank.lower.costs import typical_bytes
from onerank.lower.passes.dead_code import prune
from onerank.lower.passes.uses import Uses, is_cast

aten = torch.ops.aten
_FEWEST_BYTES = 2**24


def split_softmax(graph: Graph) -> Graph:
    if not any(op.target is aten.nll_loss_forward.default for op in graph.ops):
        return graph
    uses, replaced = Uses(graph), dict[Op, list[Op]]()
    for loss in graph.ops:
        found = _cast_and_softmax(uses, loss) if loss.target is aten.nll_loss_forward.default else None
        if found and replaced.keys().isdisjoint(found):
            replaced |= _split(*found, loss)
    ops = [each for op in graph.ops for each in replaced.get(op, [op])]
    return prune(dataclasses.replace(graph, ops=ops)) if replaced else graph


def _cast_and_softmax(uses: Uses, loss: Op) -> tuple[Op, Op] | None:
    scores, labels, weights, *_ = loss.args
    if len(scores.shape) != 2 or scores.dtype != torch.float32 or labels.dtype != torch.int64 or weights:
        return None
    softmax = uses.makers.get(scores)
    if not softmax or softmax.target is not aten._log_softmax.default or softmax.args[1] not in (1, -1):
        return None
    cast = uses.makers.get(wide := softmax.args[0])
    if not cast or not is_cast(cast) or cast.args[0].dtype not in (torch.bfloat16, torch.float16):
        return None
    if wide.dtype != scores.dtype:  # a GPU's kernel widens float16 itself
        return None
    is_written = uses.writers[scores] or uses.writers[wide]
    is_plain = scores.strides == wide.strides == (scores.shape[1], 1) and not is_written
    is_worth_it = softmax.origin.phase == Phase.FORWARD and typical_bytes(scores) >= _FEWEST_BYTES
    return (cast, softmax) if is_plain and is_worth_it else None


def _split(cast: Op, softmax: Op, loss: Op) -> dict[Op, list[Op]]:
    (scores, labels, _, reduction, ignored), logits, wide = loss.args, cast.args[0], cast.values[0]
    found: dict[Op, list[Op]] = {cast: [cast], softmax: [], loss: []}

    def add(at: Op, target: Any, *args: Any, like: Value, to: torch.dtype | None = None, **kwargs: Any) -> Value:
        result = Value(like.shape, like.strides, to or like.dtype, like.device)
        found[at].append(Op(target, args, kwargs, [result], origin=at.origin))
        return result

    column = Value((scores.shape[0], 1), (1, 1), scores.dtype, scores.device)
    row = Value(labels.shape, (1,), logits.dtype, scores.device)
    kept = add(cast, aten.clone.default, logits, like=logits)  # since the caller may change the logits

    peak = add(softmax, aten.amax.default, wide, [1], True, like=column)
    shares = add(softmax, aten.exp.default, add(softmax, aten.sub.Tensor, wide, peak, like=wide), like=wide)
    total = add(softmax, aten.sum.dim_IntList, shares, [1], True, like=column)
    log_total = add(softmax, aten.log.default, total, like=column)
    again = add(softmax, aten._to_copy.default, kept, like=wide, dtype=wide.dtype)
    shifted = add(softmax, aten.sub.Tensor, again, peak, like=wide)
    found[softmax].append(Op(aten.sub.Tensor, (shifted, log_total), results=[scores], origin=softmax.origin))

    # The stock kernel looks each row's logit up, and then reduces a matrix of one class.
    found[loss].append(Op(loss.target, (kept, labels, None, 0, ignored), {}, [row, None], True, origin=loss.origin))
    negated = dataclasses.replace(column, dtype=logits.dtype)
    negated.view = Op(aten.unsqueeze.default, (row, 1), results=[negated])
    chosen = add(loss, aten.neg.default, add(loss, aten.add.Tensor, negated, peak, like=column), like=column)
    chosen = add(loss, aten.sub.Tensor, chosen, log_total, like=column)
    is_ignored = add(loss, aten.eq.Scalar, labels, ignored, like=row, to=torch.bool)
    classes = add(loss, aten._to_copy.default, is_ignored, like=row, to=torch.int64, dtype=torch.int64)
    found[loss].append(dataclasses.replace(loss, args=(chosen, classes, None, reduction, 1)))
    return found
