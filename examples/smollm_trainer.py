"""Fine-tunes the pretrained SmolLM2 with the stock `transformers.Trainer`, compiled and then in eager.

Each batch of sentences is padded to its own length. Run it twice: the second run compiles nothing.

torchrun --nproc-per-node 2 examples/smollm_trainer.py
"""

import argparse
import tempfile
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers

import onerank

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def finetune(wrap: Callable[[torch.nn.Module], torch.nn.Module], options: argparse.Namespace) -> transformers.Trainer:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.model.layers = model.model.layers[: options.layers]
    sentences = " ".join(" ".join(topics.values()).split()).split(". ")[:200]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=2,
            max_steps=options.steps,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
            ddp_backend="gloo",
        )
        trainer = transformers.Trainer(
            wrap(model),
            arguments,
            transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            [tokenizer(each, truncation=True, max_length=64) for each in sentences],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--layers", type=int, help="keep only the first layers")
    parser.add_argument("--backend", default="inductor")
    options = parser.parse_args()

    runs = [finetune(wrap, options) for wrap in (onerank.compile(backend=options.backend), lambda model: model)]
    losses, eager_losses = ([each["loss"] for each in run.state.log_history if "loss" in each] for run in runs)

    dist.all_reduce(compiled := torch.tensor(runs[0].model.stats.compiled))
    if dist.get_rank() == 0:
        for number, (ours, eager) in enumerate(zip(losses, eager_losses), 1):
            print(f"step {number}: loss {ours:.4f}, in eager {eager:.4f}")
        print(f"Programs compiled: {compiled.item()}")
        print(f"Largest difference from eager: {max(abs(a - b) for a, b in zip(losses, eager_losses)):.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
