"""Hugging Face causal models, unmodified, in tiny random configurations."""

import pytest
import torch
import transformers
from support import assert_matches_eager, assert_same, replayed

SMALL = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA_LIKE = {**SMALL, "intermediate_size": 48, "num_key_value_heads": 2}
CONFIGS = {
    "llama": LLAMA_LIKE,
    "qwen2": LLAMA_LIKE,
    "mistral": {**LLAMA_LIKE, "sliding_window": 4},
    "gemma2": {**LLAMA_LIKE, "head_dim": 8},
    "gpt2": {**SMALL, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "mixtral": {**LLAMA_LIKE, "num_local_experts": 4},
}


def tiny(name):
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **CONFIGS[name]))


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.core] * (name == "llama")) for name in CONFIGS])
def test_training_matches_eager(name):
    def step(model, optimizer, batch):
        output = model(**batch, labels=batch["input_ids"])
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return output

    def scenario(compile):
        model, compiled, results = tiny(name), compile(step), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for padding in range(3):
            mask = torch.ones(2, 7, dtype=torch.long)
            mask[0, 7 - padding :] = 0
            output = compiled(model, optimizer, {"input_ids": torch.randint(50, (2, 7)), "attention_mask": mask})
            results.append((type(output).__name__, list(output.keys()), output.loss, output["logits"]))
        return results, model.state_dict()

    assert_matches_eager(scenario, tolerance=1e-4)


def test_the_returned_cache_serves_eager_decoding():
    model, tokens = tiny("llama").eval(), torch.randint(50, (1, 6))
    with torch.no_grad():
        output = replayed(model)(tokens[:, :5])
        following = model(tokens[:, 5:], past_key_values=output.past_key_values).logits
        assert_same(following, model(tokens).logits[:, 5:])


def test_gradient_checkpointing_hidden_states_and_a_changed_config():
    def scenario(compile):
        model = tiny("llama")
        model.gradient_checkpointing_enable()

        def step(tokens):
            output = model(tokens, labels=tokens, output_hidden_states=True)
            output.loss.backward()
            model.zero_grad()
            return output.hidden_states

        compiled, tokens = compile(step), torch.randint(50, (1, 6))
        results = [compiled(tokens) for _ in range(3)]
        model.config.num_hidden_layers = 1
        return results, compiled(tokens)

    assert_matches_eager(scenario, programs=2)
