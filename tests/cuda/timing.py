"""A bfloat16 training step of a model of 1B parameters on 8,192 tokens, as JSON: `timing.py WAY measured|simulated`."""

import json
import os
import statistics
import sys
import time

import decoder
import torch
from comparing import train_step
from parts import on_a_gpu

import onerank

IS_SMALL = bool(os.environ.get("CHECK_SMALL"))


def prepare(way):
    decoder.HEAD, decoder.LENGTH, decoder.VOCABULARY = (16, 2, 16) if IS_SMALL else (128, 2048, 32000)
    with torch.device("cuda"):
        model = (decoder.Decoder(1, 16, 16) if IS_SMALL else decoder.Decoder(18, 2048, 5632)).bfloat16()
        text = torch.randint(decoder.VOCABULARY, (4, decoder.LENGTH + 1))
    for layer in model.layers if way == "torch_compile" else ():
        layer.compile()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2 if IS_SMALL else 1e-4, fused=True)
    step = onerank.compile(loss_after_step, fullgraph=True) if way == "onerank" else loss_after_step
    return lambda: step(model, optimizer, text)


def loss_after_step(model, optimizer, text):
    return train_step(model, optimizer, text)[0]


def measured(way):
    with on_a_gpu():
        step, times, losses = prepare(way), [], []
        for _ in range(4 if IS_SMALL else 12):
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            started = time.perf_counter()
            losses.append(step().item())
            times.append(time.perf_counter() - started)
        return {
            "first_s": times[0],
            "step_ms": 1000 * statistics.median(times[2:]),
            "peak_bytes": torch.cuda.max_memory_allocated(),
            "losses": losses,
            "gpu": torch.cuda.get_device_name(),
        }


def simulated(way):
    from stand_in import timeline

    with timeline.first_of(1):
        return vars(timeline.simulate(prepare(way)))


if __name__ == "__main__":
    print(json.dumps({"measured": measured, "simulated": simulated}[sys.argv[2]](sys.argv[1])))
