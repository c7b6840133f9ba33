"""The pretrained SmolLM2, unmodified, tensor parallel from one program.

torchrun --nproc-per-node 3 examples/smollm_tensor_parallel.py
"""

import argparse
import copy

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM, AutoTokenizer

import onerank

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # its 3 key-value heads suit 3 ranks


def parallelize(model: torch.nn.Module) -> torch.nn.Module:
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": RowwiseParallel(),
        "model.layers.*.mlp.gate_proj": ColwiseParallel(),
        "model.layers.*.mlp.up_proj": ColwiseParallel(),
        "model.layers.*.mlp.down_proj": RowwiseParallel(),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    return parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan, src_data_rank=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--layers", type=int, help="keep only the first layers")
    parser.add_argument("--backend", default="inductor")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    whole = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    whole.model.layers = whole.model.layers[: options.layers]
    sharded = parallelize(copy.deepcopy(whole))
    chat = [{"role": "user", "content": options.prompt}]
    tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]

    forward = onerank.compile(sharded, backend=options.backend)
    with torch.no_grad():
        logits = forward(tokens, use_cache=False).logits
        difference = (logits - whole(tokens, use_cache=False).logits).abs().max().item()

    dist.all_reduce(compiled := torch.tensor(forward.stats.compiled))
    if dist.get_rank() == 0:
        print(f"Next token: {tokenizer.decode(logits[0, -1].argmax())!r}")
        print(f"Programs compiled: {compiled.item()}")
        print(f"Largest difference from the unsharded model: {difference:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
