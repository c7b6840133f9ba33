"""A call's seeds. Each is one draw from a stock generator, so that seeding, saving and restoring work as ever."""

from collections.abc import Callable
from typing import Any

import torch

from onerank.ops.definition import define

_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # spreads successive offsets over all 64 bits


def draw_seed(generator: torch.Generator | None = None) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device="cpu", generator=generator)


def draw_gpu_seed(device: torch.device) -> torch.Tensor:
    """The GPU's generator is a seed and an offset, both on the host, so this does not wait for the device."""
    torch.cuda.init()
    generator = torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)  # its smallest step
    return draw_seed(torch.Generator().manual_seed((generator.initial_seed() + offset // 4 * _GOLDEN_RATIO) % 2**64))


def _generator(device: torch.device | None, kind: str) -> torch.Generator:
    if kind == "cpu" or device is None:
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[device.index]


def generator_state(device: torch.device | None, kind: str) -> torch.Tensor:
    return _generator(device, kind).get_state()


def set_generator_state(device: torch.device | None, kind: str, state: torch.Tensor) -> None:
    _generator(device, kind).set_state(state)


def seeded(device: torch.device | None, key: torch.Tensor, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a stock random op from a key, leaving the generators as they were."""
    low, high = (word & 0xFFFFFFFF for word in key.tolist())
    gpus = [device.index] if device and torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)):
            generator.manual_seed(high << 32 | low)
        return op(*args, **kwargs)


GENERATOR_STATE = define("generator_state", generator_state, takes_device=True, is_pure=True)
SET_GENERATOR_STATE = define("set_generator_state", set_generator_state, takes_device=True)
SEEDED = define("seeded", seeded, takes_device=True, draws=True)  # printed around an op that has a seed
