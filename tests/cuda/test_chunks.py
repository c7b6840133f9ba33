"""Losses in chunks on CUDA tensors."""

import pytest
import torch
import torch.nn.functional as F
from drawn_losses import check, is_chunked, program, small_chunks
from stand_in import runtime, values

import onerank


@pytest.mark.parametrize(("precision", "backend"), [("bfloat16", "inductor"), ("float16", "eager")])
def test_a_narrow_head_matches_eager(precision, backend):
    lines = [
        "z = F.linear(x, p.weight, p.bias)[:, :-1] / a.host_temperature",
        "return F.cross_entropy(z.flatten(0, 1).float(), y[:, 1:].flatten()), z.detach().max(), z",
    ]
    with values.computed():
        graphs = check(program(lines, precision=precision), backend, ["ordinary", "all rows ignored"], "cuda")
    assert all(map(is_chunked, graphs))


def test_a_chunk_of_cross_entropy_takes_three_products_a_lookup_and_one_kernel():
    def step(x, weight, labels):
        loss = F.cross_entropy(F.linear(x, weight).float(), labels)
        return loss.detach(), torch.autograd.grad(loss, (x, weight))

    def counts(chunks):
        x, weight = (torch.ones(each, 16).to("cuda", torch.bfloat16).requires_grad_() for each in (64 * chunks, 512))
        compiled, labels = onerank.compile(step, fullgraph=True), torch.ones(len(x), dtype=torch.int64, device="cuda")
        compiled(x, weight, labels)
        return runtime.counted(compiled, x, weight, labels)

    with small_chunks():
        fewer, more = counts(2), counts(3)
    assert [more[each] - fewer[each] for each in ("products", "triton", "syncs")] == [3, 1, 0]
    # The lookup also clears a count, by a kernel or by a memset according to the release.
    assert sum(more[each] - fewer[each] for each in ("launches", "copies")) == 2
