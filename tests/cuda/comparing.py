"""What the parts of `check.py` compare: relative errors against eager, on the same device."""

import decoder
import stand_in
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_only

IS_SMALL = stand_in.FOLDER is not None
errors = []  # of every comparison so far


def whole(tree):
    return tree_map_only(DTensor, _gathered, tree)


def _gathered(tensor):
    """Eager's `full_tensor` would hand gloo an address on the GPU, where two ranks share one."""
    (placement,), local = tensor.placements, tensor.to_local()
    if not placement.is_shard():
        return tensor.full_tensor()
    dist.all_gather_object(shards := [None] * dist.get_world_size(), local.detach().cpu())
    return torch.cat(shards, placement.dim).to(local.device)


def compare(got, wanted, tolerance=1e-4):
    """Each tensor's error, as a share of its own norm."""
    got, wanted = ({keystr(path): each for path, each in tree_leaves_with_path(whole(tree))} for tree in (got, wanted))
    assert wanted and got.keys() == wanted.keys(), f"the results differ in {got.keys() ^ wanted.keys()}"
    for name, right in wanted.items():
        assert (got[name].shape, got[name].dtype) == (right.shape, right.dtype), f"{name} has another shape or dtype"
        ours, right = (each.detach().cpu().double() for each in (got[name], right))
        errors.append(error := ((ours - right).norm() / right.norm()).item())
        assert error <= tolerance, f"{name} has a relative error of {error:.1e}, where {tolerance:g} is allowed"


def small_model():
    torch.manual_seed(0)
    decoder.VOCABULARY, decoder.LENGTH = (16, 4) if IS_SMALL else (2048, 128)
    return (decoder.Decoder(1, 32, 16) if IS_SMALL else decoder.Decoder(2, 64, 96)).cuda()


def loss_of(model, text):
    logits = tree_map_only(DTensor, DTensor.full_tensor, model(text[:, :-1]))
    return F.cross_entropy(logits.float().flatten(0, 1), text[:, 1:].flatten())


def train_step(model, optimizer, text):
    (loss := loss_of(model, text)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    gradients = [each.grad for each in model.parameters()]
    optimizer.zero_grad()
    return loss.detach(), gradients


def trained(model, step, splits_batch=False, calls=3, **options):
    """The loss and gradients of some steps, and how far each weight has moved."""
    names = [name.removeprefix("module.") for name, _ in model.named_parameters()]
    before = [whole(each.detach()).clone() for each in model.parameters()]
    # With the usual eps, a weight's change would hardly depend on its gradient's size.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, **options)
    texts = torch.randint(
        decoder.VOCABULARY, (calls, 2, decoder.LENGTH + 1), generator=torch.Generator().manual_seed(1)
    )
    texts = texts.chunk(dist.get_world_size(), 1)[dist.get_rank()] if splits_batch else texts
    losses, gradients = zip(*(step(model, optimizer, text.cuda()) for text in texts))
    losses = torch.stack(losses)  # only now, so that a result which a later call overwrote is wrong
    if splits_batch:
        dist.all_reduce(losses := losses / dist.get_world_size())
    return {
        "losses": losses,
        "gradients": [dict(zip(names, each)) for each in gradients],
        "changes": {name: whole(now.detach()) - old for name, now, old in zip(names, model.parameters(), before)},
    }
