"""The pretrained SmolLM2 answers a prompt through the stock `generate()`, tensor parallel, in eager and then compiled.

Run it twice: the second run compiles nothing.

torchrun --nproc-per-node 3 examples/smollm_generate.py
"""

import argparse
import time

import torch
import torch.distributed as dist
from smollm_tensor_parallel import MODEL, parallelize
from transformers import AutoModelForCausalLM, AutoTokenizer

import onerank


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--layers", type=int, help="keep only the first layers")
    parser.add_argument("--backend", default="inductor")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    depth = {"num_hidden_layers": options.layers} if options.layers else {}
    model = parallelize(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, **depth))
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    def answer() -> tuple[torch.Tensor, float]:
        """The tokens, and the milliseconds for each."""
        started, count = time.perf_counter(), options.tokens
        tokens = model.generate(**prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)[0, -count:]
        return tokens, 1000 * (time.perf_counter() - started) / count

    eager_tokens, eager_time = [answer() for _ in range(2)][-1]
    model.forward = onerank.compile(model.forward, backend=options.backend)
    tokens, our_time = [answer() for _ in range(2)][-1]

    dist.all_reduce(compiled := torch.tensor(model.forward.stats.compiled))
    if dist.get_rank() == 0:
        print(f"Answer: {tokenizer.decode(tokens)!r}")
        print(f"Programs compiled: {compiled.item()}")
        print(f"Tokens that differ from eager: {(tokens != eager_tokens).sum().item()}")
        print(f"A token takes {our_time:.0f} ms compiled, and {eager_time:.0f} ms in eager.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
