"""torchao as it ships, against eager. Its float8 products run as `_scaled_mm`, unless a test emulates them."""

import dataclasses

import pytest
import torch
from cluster import on_ranks
from support import (
    assert_matches_eager,
    both_backends,
    collectives_in,
    gradients,
    grid,
    line,
    own_data,
    train_step,
)
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torchao import optim
from torchao.float8 import Float8LinearConfig, convert_to_float8_training, precompute_float8_dynamic_scale_for_fsdp
from torchao.float8.float8_tensor_parallel import Float8ColwiseParallel, Float8RowwiseParallel
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, quantize_, to_nf4
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4

import onerank
from onerank.artifact.format import from_bytes

each_recipe = pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "rowwise_with_gw_hp"])


def block():
    return nn.Sequential(nn.Linear(32, 64, bias=False), nn.ReLU(), nn.Linear(64, 32))


def in_float8(model, recipe="tensorwise", **options):
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), **options)
    return convert_to_float8_training(model, config=config)


def sharded(model, mesh, **options):
    for each in (*model, model):
        fully_shard(each, mesh=mesh, **options)
    return model


def trained(compile, model, batch, make=lambda each: torch.optim.SGD(each, lr=0.1), step=train_step):
    optimizer, step = make(model.parameters()), compile(step)
    return [step(model, optimizer, batch()) for _ in range(4)], list(model.parameters())


@pytest.mark.core
@each_recipe
def test_float8_training(recipe):
    def scenario(compile):
        model = in_float8(block(), recipe, emulate=recipe != "tensorwise" and torch.__version__ < "2.13")  # no kernel
        return trained(compile, model, lambda: torch.randn(2, 16, 32))

    assert_matches_eager(scenario, tolerance=0)


@each_recipe
def test_float8_casts_fuse_and_the_products_keep_their_kernel(recipe, cache):
    def scenario(compile):
        model = in_float8(block(), recipe)
        y = compile(model)(x := torch.randn(32, 32, requires_grad=True))
        y.backward(torch.randn_like(y))
        return y, x.grad, gradients(model)

    assert_matches_eager(scenario, "inductor", tolerance=1e-3)
    (artifact,) = cache.glob("*.onerank")
    entries = from_bytes(artifact.read_bytes(), str(artifact)).members["program.py"].decode().partition("def step(")[2]
    assert entries.count("_scaled_mm") == (4 if recipe.endswith("hp") else 6)
    assert "float8" not in entries


def test_a_float8_module_compiles_whole_by_default():
    model = onerank.compile(in_float8(block()), backend="eager")
    for _ in range(3):
        model(torch.randn(16, 32)).sum().backward()
    assert (model.stats.compiled, model.stats.in_parts) == (1, 0)


def test_another_float8_config_is_another_program():
    def scenario(compile):
        step, x = compile(lambda model, x: model(x)), torch.randn(16, 32)
        models = [in_float8(block(), recipe) for recipe in ("tensorwise", "rowwise", "tensorwise")]
        return [step(model, x) for model in (*models, *models)]

    assert_matches_eager(scenario, programs=2, tolerance=0)


@each_recipe
@on_ranks()
def test_float8_under_fsdp(recipe):
    def scenario(compile):
        model = sharded(in_float8(nn.Sequential(block(), block()), recipe), line())
        return trained(compile, model, lambda: own_data(16, 32))

    assert_matches_eager(scenario)


@pytest.mark.core
@pytest.mark.parametrize("is_hybrid", [False, True])
@on_ranks()
def test_float8_all_gather_sends_one_message_of_bytes_for_a_block(is_hybrid):
    def build():
        model = in_float8(nn.Sequential(block(), block()), enable_fsdp_float8_all_gather=True)
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        return sharded(model, grid() if is_hybrid else line(), mp_policy=policy)

    (step,) = assert_matches_eager(lambda compile: trained(compile, build(), lambda: own_data(16, 32)))
    model = build()
    found = collectives_in(step.capture(model, torch.optim.SGD(model.parameters(), lr=0.1), torch.randn(16, 32)))
    assert found[:2] == ["all_reduce_bucket", "all_gather_into_tensor_bucket"]  # the scales, then the weights
    assert [each for each in found if "gather" in each] == ["all_gather_into_tensor_bucket"] * 4


@on_ranks()
def test_float8_all_gather_with_scales_computed_after_the_update():
    def step(model, optimizer, x):
        loss = train_step(model, optimizer, x)
        precompute_float8_dynamic_scale_for_fsdp(model)
        return loss

    def scenario(compile):
        model = sharded(in_float8(nn.Sequential(block(), block()), enable_fsdp_float8_all_gather=True), line())
        found = trained(compile, model, lambda: own_data(16, 32), torch.optim.AdamW, step)
        return found, model[0][0].weight._local_tensor._precomputed_scale

    assert_matches_eager(scenario, programs=2)


@on_ranks()
def test_float8_all_gather_around_compiled_blocks():
    def scenario(compile):
        model = in_float8(nn.Sequential(block(), block()), enable_fsdp_float8_all_gather=True)
        for each in model:
            each.forward = compile(each.forward)
        return trained(lambda step: step, sharded(model, line()), lambda: own_data(16, 32).requires_grad_())

    assert_matches_eager(scenario)


@each_recipe
@pytest.mark.parametrize("has_fsdp", [False, True])
@on_ranks()
def test_float8_under_tensor_parallel(recipe, has_fsdp):
    gathers_float8 = recipe == "tensorwise"
    columns, rows = (
        (Float8ColwiseParallel, Float8RowwiseParallel) if gathers_float8 else (ColwiseParallel, RowwiseParallel)
    )

    def scenario(compile):
        model = nn.Sequential(block(), block())
        model = in_float8(model, recipe, enable_fsdp_float8_all_gather=gathers_float8 and has_fsdp, emulate=True)
        for each in model:
            plan = {"0": columns(input_layouts=Replicate()), "2": rows(output_layouts=Replicate())}
            parallelize_module(each, grid()["tp"], plan)
        return trained(compile, sharded(model, grid()["dp"]) if has_fsdp else model, lambda: torch.randn(16, 32))

    assert_matches_eager(scenario)


@both_backends
@pytest.mark.parametrize("config", [Int8WeightOnlyConfig, Int8DynamicActivationInt8WeightConfig])
def test_int8_weights_for_inference(config, backend):
    def scenario(compile):
        quantize_(model := block(), config())
        compiled = compile(model)
        with torch.inference_mode():
            return [compiled(torch.randn(32, 32)) for _ in range(3)]

    assert_matches_eager(scenario, backend)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(to_nf4(torch.randn(64, 64), 16, 16), requires_grad=False)
        self.down, self.up = nn.Linear(64, 4, bias=False), nn.Linear(4, 64, bias=False)

    def forward(self, x):
        return linear_nf4(x, self.weight) / 8 + self.up(self.down(x))


@both_backends
def test_nf4_weights_under_an_adapter(backend):
    def scenario(compile):
        return trained(compile, nn.Sequential(Adapted(), Adapted()), lambda: torch.randn(8, 64))

    assert_matches_eager(scenario, backend)


@on_ranks()
def test_nf4_weights_under_fsdp():
    def scenario(compile):
        return trained(compile, sharded(nn.Sequential(Adapted(), Adapted()), line()), lambda: own_data(8, 64))

    assert_matches_eager(scenario)


def with_low_bit_state(compile, kind, model, batch):
    optimizer = getattr(optim, kind)(model.parameters(), lr=0.01)
    with torch.compiler.set_stance("force_eager"):  # it compiles its own update
        losses = trained(compile, model, batch, lambda _: optimizer)
    return losses, list(optimizer.state.values())


@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_low_bit_optimizers(kind):
    def scenario(compile):
        return with_low_bit_state(compile, kind, nn.Linear(64, 64), lambda: torch.randn(8, 64))

    assert_matches_eager(scenario, programs=2, tolerance=0)


@on_ranks()
def test_a_low_bit_optimizer_under_fsdp():
    def scenario(compile):
        model = fully_shard(nn.Linear(64, 256), mesh=line())
        return with_low_bit_state(compile, "AdamW8bit", model, lambda: own_data(8, 64))

    assert_matches_eager(scenario, programs=2)
