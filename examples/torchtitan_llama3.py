"""Stock torchtitan: its trainer and debug Llama 3, FSDP2 by tensor parallel, on Python's help topics.

It keeps torchtitan's selective checkpointing, its chunked loss and gradient accumulation.

torchrun --nproc-per-node 4 examples/torchtitan_llama3.py --compile blocks
"""

import argparse
import dataclasses
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch_remat

if not torch.cuda.is_available():
    import torchtitan_on_cpu  # noqa: F401

from torchtitan.components.data import ConcatThenSplitPackingConfig, SingleDatasetConfig
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common.linear import Linear
from torchtitan.trainer import Trainer
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

import onerank

LENGTH, ACCUMULATION = 128, 2


class Bytes(BaseTokenizer):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config: Config, tokenizer_path: str) -> None:
        super().__init__()
        self.bos_id, self.eos_id = 256, 257

    def encode(self, text: str, **_: bool) -> list[int]:
        return [self.bos_id, *text.encode(), self.eos_id]

    def decode(self, tokens: list[int]) -> str:
        return bytes(each for each in tokens if each < 256).decode(errors="replace")

    def get_vocab_size(self) -> int:
        return 258


@dataclasses.dataclass
class Sentences:
    def build(self) -> list[dict[str, str]]:
        return [{"text": each} for each in " ".join(" ".join(topics.values()).split()).split(". ")]


def configure(options: argparse.Namespace) -> Trainer.Config:
    parallelism = ParallelismConfig(data_parallel_shard_degree=2, tensor_parallel_degree=2)
    config = llama3_debugmodel(LENGTH, parallelism=parallelism, attn_backend="flex")
    config.model.layers, config.model.local_compile_regions = config.model.layers[: options.layers], []
    for _, linear, *_ in config.model.traverse(Linear.Config):
        linear.inplace_wgrad_accum = False  # as torchtitan requires of any compiler
    config.tokenizer, config.debug.seed = Bytes.Config(), 0
    text = SingleDatasetConfig(source=Sentences(), processor=TextProcessor.Config())
    config.dataloader.dataset = ConcatThenSplitPackingConfig(dataset=text)
    training = config.training
    training.steps, training.disable_cuda_graphs, training.mixed_precision_param = options.steps, True, options.dtype
    training.num_tokens_per_microbatch_per_dp_rank = LENGTH
    training.num_tokens_per_train_step = LENGTH * parallelism.data_parallel_shard_degree * ACCUMULATION
    return config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", choices=["none", "blocks", "whole"], default="whole")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--layers", type=int, help="keep only the first layers")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--backend", default="inductor")
    options = parser.parse_args()

    trainer = configure(options).build()
    engine, compile = trainer.engine, onerank.compile(backend=options.backend, fullgraph=True)
    if options.compile == "blocks":
        for block in engine.model_parts[0].layers.values():
            # Under one name, where torchtitan gives each block's checkpoint its own, they share a program.
            block.forward = torch_remat.checkpoint(region_name="block")(block.forward.__wrapped__)
            compile(block)
    elif options.compile == "whole":
        engine._run_forward_backward = compile(engine._run_forward_backward)

    def log(step: int, loss: float, _: float, norm: float, **__: object) -> None:
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss:.5f}, gradient norm {norm:.5f}")

    trainer.metrics_processor.log = log
    trainer.train()
    trainer.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
