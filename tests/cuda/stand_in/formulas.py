"""The ops that PyTorch has only for GPUs. Each is given its arguments by name, and fills in its results."""

import torch


def _attention(named, seed):
    query, key, value = (named[each].float() for each in ("query", "key", "value"))
    key, value = (each.repeat_interleave(query.size(1) // each.size(1), 1) for each in (key, value))
    scale = named.get("scale") or query.size(-1) ** -0.5
    scores = query @ key.mT * scale + (0 if named.get("attn_bias") is None else named["attn_bias"])
    if named.get("is_causal"):
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    p = named.get("dropout_p", 0)
    kept = (torch.rand(scores.shape, generator=torch.Generator().manual_seed(seed)) >= p) / (1 - p)
    return query, key, value, scale, scores, kept


def _attend(named, out):
    seed = int(torch.randint(2**31, ())) if named.get("dropout_p") else 0
    _, _, value, _, scores, kept = _attention(named, seed)
    out[0].copy_((scores.softmax(-1) * kept) @ value)
    if out[1] is not None and out[1].numel():
        out[1].flatten(2)[..., : scores.size(2)] = scores.logsumexp(-1)
    if seed:
        out[2 if len(out) == 4 else 6].view(torch.int64).fill_(seed)


def _attend_backward(named, out):
    seed = int(named["philox_seed"].view(torch.int64).flatten()[0]) if named.get("dropout_p") else 0
    query, key, value, scale, scores, kept = _attention(named, seed)
    upstream = next(iter(named.values())).float()
    shares = (scores - named["logsumexp"].flatten(2)[..., : scores.size(2), None]).exp()
    of_scores = shares * (upstream @ value.mT * kept - (upstream * named["out"]).sum(-1, True)) * scale
    for target, found in zip(out, (of_scores @ key, of_scores.mT @ query, (shares * kept).mT @ upstream)):
        if target is not None:
            target.copy_(found.unflatten(1, (target.size(1), -1)).sum(2))


def _norm_backward(named, out):
    dims, weight = list(range(-len(named["normalized_shape"]), 0)), named["weight"]
    unit, upstream = named["input"].float() * named["rstd"], named["grad_out"].float()
    scaled = upstream if weight is None else upstream * weight
    if out[0] is not None:
        out[0].copy_((scaled - unit * (scaled * unit).mean(dims, True)) * named["rstd"])
    if out[1] is not None:
        out[1].copy_((upstream * unit).sum_to_size(weight.shape))


def _widening_product(named, out):
    *bias, left, right = (named[each].to(out.dtype) for each in ("self", "mat1", "mat2") if each in named)
    scales = {each: named[each] for each in ("alpha", "beta") if each in named}
    out.copy_(torch.addmm(*bias, left, right, **scales) if bias else left @ right)


FORMULAS = {  # by the name of an op, or of one overload
    **dict.fromkeys(("mm.dtype", "mm.dtype_out", "addmm.dtype", "addmm.dtype_out"), _widening_product),
    "_fused_rms_norm_backward": _norm_backward,
    **{
        f"_scaled_dot_product_{kind}_attention{suffix}": formula
        for kind in ("flash", "efficient", "cudnn")
        for suffix, formula in (("", _attend), ("_backward", _attend_backward))
    },
}
