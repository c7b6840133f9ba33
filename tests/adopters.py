"""Runs the lines of docs/adopting.md in their frameworks, with and without onerank. For `torchrun`."""

import re
import sys
import types
from pathlib import Path

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from support import assert_same, from_all_ranks, mlp, train_step
from test_transformers import tiny
from torch.utils.data import DataLoader

import onerank

PAGE = (Path(__file__).parent.parent / "docs" / "adopting.md").read_text()


def plain_loop(line):
    model = line(model=torch.nn.parallel.DistributedDataParallel(mlp())).model
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return [train_step(model, optimizer, torch.randn(4, 8) + dist.get_rank()) for _ in range(3)]


def with_trainer(line):
    options = {"max_steps": 3, "logging_steps": 1, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        sys.argv[1], 2, gradient_accumulation_steps=2, ddp_backend="gloo", **options
    )
    dataset = [{"input_ids": each, "labels": each} for each in torch.randint(50, (24, 6))]
    trainer = line(model=tiny("llama"), arguments=arguments, dataset=dataset).trainer
    trainer.train()
    return [each["loss"] for each in trainer.state.log_history[:3]], trainer.model.state_dict()


def with_accelerate(line):
    accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), mlp()
    optimizer, loader = torch.optim.AdamW(model.parameters()), DataLoader(torch.randn(32, 8), 4)
    prepared = line(accelerator=accelerator, model=model, optimizer=optimizer, loader=loader)
    for batch in prepared.loader:
        with accelerator.accumulate(prepared.model):
            accelerator.backward(prepared.model(batch).square().mean())
            prepared.optimizer.step()
            prepared.optimizer.zero_grad()
    return accelerator.unwrap_model(prepared.model).state_dict()


def with_lightning(line):
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            line(self=self, network=mlp())

        def training_step(self, batch):
            self.log("loss", loss := self.network(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    trainer.fit(task := Task(), DataLoader(torch.randn(32, 8), 4))
    return task.state_dict()


def with_generate(line):
    model = line(model=tiny("llama").eval()).model
    return model.generate(torch.randint(3, 50, (1, 4)), min_new_tokens=6, max_new_tokens=6, pad_token_id=0)


def run(job, heading, compile):
    code = re.search(rf"## {re.escape(heading)}\n.*?```python\n(.*?)```", PAGE, re.DOTALL)[1]

    def line(**names):
        exec(code, {"onerank": types.SimpleNamespace(compile=compile), "transformers": transformers}, names)
        return types.SimpleNamespace(**names)

    torch.manual_seed(0)
    return job(line)


def check(job, heading):
    def compile(target):
        compiled.append(
            onerank.compile(target, backend="eager", cache_dir=Path(sys.argv[1], job.__name__), fullgraph=True)
        )
        return compiled[-1]

    compiled = []
    assert_same(run(job, heading, compile), run(job, heading, lambda target: target), 1e-4)
    programs = sum(from_all_ranks(compiled[0].stats.compiled))
    if dist.get_rank() == 0:
        print(f"{heading}: {programs} compiled")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    check(plain_loop, "A plain loop")
    check(with_trainer, "Trainer")
    check(with_accelerate, "accelerate")
    check(with_lightning, "Lightning")
    check(with_generate, "`generate()`")
