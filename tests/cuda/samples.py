"""Common ops and modules on CUDA tensors. Each sample makes a function and its arguments, in a dtype."""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


def floats(dtype, *shape):
    return torch.randn(shape).to(dtype).cuda().requires_grad_()


def indices(limit, *shape):
    return torch.randint(limit, shape).cuda()


def op(function, *operands):
    """An operand is the shape of a tensor of floats, or a function that makes any other."""
    return lambda dtype: (function, [each() if callable(each) else floats(dtype, *each) for each in operands])


def module(make, *operands, call=lambda module, *args: module(*args)):
    return lambda dtype: (call, [make().to(dtype).cuda(), *op(None, *operands)(dtype)[1]])


def with_gradients(function):
    """A step that gives the function's result, and the gradients of its arguments."""

    def step(*args):
        result = function(*args)
        result = result[0] if isinstance(result, tuple) else result
        tensors = [each for arg in args for each in (arg.parameters() if isinstance(arg, nn.Module) else [arg])]
        wanted = [each for each in tensors if each.requires_grad and result.requires_grad]
        return result.detach(), wanted and torch.autograd.grad(result, wanted, result.detach(), allow_unused=True)

    return step


ROWS, TOKENS, HEADS, IMAGES = (16, 32), (2, 8, 32), (2, 2, 16, 16), (2, 4, 8, 8)
LABELS, MASK = functools.partial(indices, 32, 16), lambda: (torch.rand(ROWS) < 0.5).cuda()
attention = F.scaled_dot_product_attention

SAMPLES = {
    "rms_norm": op(lambda x, w: F.rms_norm(x, w.shape, w), TOKENS, (32,)),
    "rms_norm with no weight": op(lambda x: F.rms_norm(x, (8, 32), eps=1e-3), TOKENS),
    "rms_norm of heads": op(lambda x, w: F.rms_norm(x.transpose(1, 2), w.shape, w).sin(), HEADS, (16,)),
    "rms_norm of a sum": op(lambda x, y, w: F.rms_norm(x + y, w.shape, w) * 2, TOKENS, TOKENS, (32,)),
    "LayerNorm": module(lambda: nn.LayerNorm(32), TOKENS),
    "GroupNorm": module(lambda: nn.GroupNorm(2, 4), IMAGES),
    "BatchNorm": module(lambda: nn.BatchNorm2d(4), IMAGES),
    "BatchNorm in eval": module(lambda: nn.BatchNorm2d(4).eval(), IMAGES),
    "InstanceNorm": module(lambda: nn.InstanceNorm2d(4, affine=True), IMAGES),
    "weight_norm": module(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(32, 8)), ROWS),
    "normalize": op(F.normalize, ROWS),
    "Linear": module(lambda: nn.Linear(32, 32), TOKENS),
    "Linear of a transpose": module(lambda: nn.Linear(32, 32), TOKENS, call=lambda f, x: f(x.transpose(0, 1))),
    "matmul": op(lambda a, b: a @ b.mT, HEADS, HEADS),
    "einsum": op(lambda a, b: torch.einsum("bhqd,bhkd->bqk", a, b), HEADS, HEADS),
    "Embedding": module(lambda: nn.Embedding(32, 8, padding_idx=0), LABELS),
    "EmbeddingBag": module(lambda: nn.EmbeddingBag(32, 8), lambda: indices(32, 4, 4)),
    "Conv2d": module(lambda: nn.Conv2d(4, 4, 3), IMAGES),
    "depthwise Conv1d": module(lambda: nn.Conv1d(8, 8, 3, groups=8), TOKENS),
    "max_pool": op(lambda x: F.max_pool2d(x, 2), IMAGES),
    "avg_pool": op(lambda x: F.avg_pool2d(x, 2), IMAGES),
    "adaptive_avg_pool": op(lambda x: F.adaptive_avg_pool2d(x, 3), IMAGES),
    "nearest": op(lambda x: F.interpolate(x, scale_factor=2), IMAGES),
    "bilinear": op(lambda x: F.interpolate(x, (12, 12), mode="bilinear"), IMAGES),
    "pad": op(lambda x: F.pad(F.pad(x, (1, 1)), (1, 1, 1, 1), "reflect"), IMAGES),
    "pixel_shuffle": op(lambda x: F.pixel_shuffle(x, 2), IMAGES),
    "causal attention": op(lambda *each: attention(*each, is_causal=True), HEADS, HEADS, HEADS),
    "masked attention": op(lambda x, mask: attention(x, x, x, mask[:, :16]), HEADS, MASK),
    "grouped attention": op(lambda q, k: attention(q, k, k, enable_gqa=True), HEADS, (2, 1, 16, 16)),
    "MultiheadAttention": module(lambda: nn.MultiheadAttention(32, 2), TOKENS, call=lambda f, x: f(x, x, x)),
    "TransformerEncoderLayer": module(lambda: nn.TransformerEncoderLayer(32, 2, 32, dropout=0), TOKENS),
    "LSTM": module(lambda: nn.LSTM(32, 8), TOKENS),
    "GRUCell": module(lambda: nn.GRUCell(32, 8), ROWS),
    "softmax": op(lambda x: x.softmax(-1), ROWS),
    "softmax in float32": op(lambda x: x.softmax(-1, torch.float32), ROWS),
    "logsumexp": op(lambda x: x.logsumexp(-1), ROWS),
    "cross_entropy": op(F.cross_entropy, ROWS, LABELS),
    "smoothed cross_entropy": op(lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1), ROWS, LABELS),
    "binary_cross_entropy": op(F.binary_cross_entropy_with_logits, ROWS, ROWS),
    "kl_div": op(lambda x, y: F.kl_div(x, y, reduction="batchmean", log_target=True), ROWS, ROWS),
    "mse_loss": op(F.mse_loss, ROWS, ROWS),
    "l1_loss": op(F.l1_loss, ROWS, ROWS),
    "smooth_l1_loss": op(F.smooth_l1_loss, ROWS, ROWS),
    "cosine_similarity": op(F.cosine_similarity, ROWS, ROWS),
    "activations": op(lambda x: F.mish(F.softplus(F.elu(F.logsigmoid(F.hardswish(F.glu(x)))))), ROWS),
    "gated unit": op(lambda a, b: F.silu(a) * F.gelu(b, approximate="tanh").relu(), ROWS, ROWS),
    "PReLU": module(nn.PReLU, ROWS),
    "statistics": op(lambda x: x.var(1) + x.std(1) + x.mean(1) + x.norm(dim=1), ROWS),
    "max": op(lambda x: x.max(1).values + x.max() + x.amax(1), ROWS),
    "topk": op(lambda x: x.topk(2), ROWS),
    "sort": op(lambda x: x.sort(), ROWS),
    "cumsum": op(lambda x: x.cumsum(1), ROWS),
    "prod": op(lambda x: x.prod(1), (4, 4)),
    "cumprod": op(lambda x: x.cumprod(1), (4, 4)),
    "gather": op(lambda x, at: x.gather(1, at[:, None]), ROWS, LABELS),
    "index": op(lambda x, at: x[:, at], ROWS, LABELS),
    "index by a list": op(lambda x: x[[1, 3]], ROWS),
    "index by a mask": op(lambda x, mask: x[mask], ROWS, MASK),
    "index_select": op(lambda x, at: x.index_select(1, at), ROWS, LABELS),
    "index_add": op(lambda x, y, at: x.index_add(1, at, y), ROWS, (16, 16), LABELS),
    "scatter_add": op(lambda x, y, at: x.scatter_add(1, at[:, None], y), ROWS, (16, 1), LABELS),
    "masked assignment": op(lambda x, mask: (y := x.clone(), y.__setitem__(mask, 0))[0], ROWS, MASK),
    "slice assignment": op(lambda x: (y := x.clone(), y.__setitem__(1, 0.5))[0], ROWS),
    "masked_fill": op(lambda x, mask: x.masked_fill(mask, -1.0), ROWS, MASK),
    "where": op(lambda x, mask: torch.where(mask, x, 0.0), ROWS, MASK),
    "one_hot": op(lambda at: F.one_hot(at, 32), LABELS),
    "repeat_interleave": op(lambda x: x.repeat_interleave(2, 1), ROWS),
    "split and cat": op(lambda x: torch.cat(x.chunk(2, 1)[::-1], 1), ROWS),
    "addcmul": op(lambda x, y: torch.addcmul(x.sin(), y, y, value=0.5), ROWS, ROWS),
    "roll": op(lambda x: x.roll(1, 1), ROWS),
    "rotary": op(lambda x: torch.view_as_real(torch.view_as_complex(x.float().view(16, 16, 2)) * 1j), ROWS),
    "a literal": op(lambda x: x * torch.tensor([2.0] * 32, device=x.device, dtype=x.dtype), ROWS),
    "a host's scalar": op(lambda x, scale: (x * scale).sin(), ROWS, lambda: torch.tensor(0.5)),
    "a causal mask": op(lambda x: x + torch.full(ROWS, -1.0, device=x.device).triu(1), ROWS),
    "in place": op(lambda x, mean: mean.mul_(0.9).add_(x.detach()), ROWS, lambda: torch.ones(ROWS).cuda()),
    "checkpoint": op(lambda x: checkpoint(lambda x: (x @ x.T).sin(), x, use_reentrant=False), ROWS),
    "autocast": module(lambda: nn.Linear(32, 8), ROWS, call=torch.autocast("cuda", torch.bfloat16)(lambda f, x: f(x))),
}
RANDOM = {
    "dropout": op(F.dropout, ROWS),
    "dropout in attention": op(lambda x: attention(x, x, x, dropout_p=0.5), HEADS),
    "randn_like": op(torch.randn_like, ROWS),
    "rand": op(lambda x: torch.rand(ROWS, device=x.device), ROWS),
    "multinomial": op(lambda x: x.softmax(1).multinomial(1), ROWS),
    "randperm": op(lambda x: torch.randperm(8, device=x.device), ROWS),
}
