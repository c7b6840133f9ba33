"""Hugging Face models, unmodified, in tiny random configurations."""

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
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
CONFIGS = {
    "llama": LLAMA_LIKE,
    "qwen2": LLAMA_LIKE,
    "mistral": {**LLAMA_LIKE, "sliding_window": 4},
    "gemma2": {**LLAMA_LIKE, "head_dim": 8},
    "gpt2": {**SMALL, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "mixtral": {**LLAMA_LIKE, "num_local_experts": 4},
    "qwen3": {
        **LLAMA_LIKE,
        "head_dim": 8,
        "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
        "max_position_embeddings": 6,
    },
    "phi3": {**LLAMA_LIKE, "pad_token_id": 0},
    "gpt_neox": {**SMALL, "intermediate_size": 48},
    "opt": {**SMALL, "ffn_dim": 48, "dropout": 0.0, "word_embed_proj_dim": 32},
    "bert": {**SMALL, **NO_DROPOUT, "intermediate_size": 48},
    "vit": {**SMALL, **NO_DROPOUT, "intermediate_size": 48, "image_size": 8, "patch_size": 4},
    "t5": {**SMALL, "d_ff": 48, "d_kv": 8, "num_decoder_layers": 1, "dropout_rate": 0.0, "decoder_start_token_id": 0},
}
HEADS = {"bert": "SequenceClassification", "vit": "ImageClassification", "t5": "Seq2SeqLM"}


def tiny(name):
    kind = getattr(transformers, f"AutoModelFor{HEADS.get(name, 'CausalLM')}")
    return kind.from_config(transformers.AutoConfig.for_model(name, **CONFIGS[name]))


def padded_batch(name, length):
    tokens, mask = torch.randint(3, 50, (2, length)), torch.arange(length) < torch.tensor([[length], [3]])
    if name == "vit":
        return {"pixel_values": torch.randn(length, 3, 8, 8), "labels": tokens[0] % 2}
    labels = tokens[:, 0] % 2 if name == "bert" else tokens.masked_fill(~mask, -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.core] * (name == "llama")) for name in CONFIGS])
def test_training_matches_eager(name):
    def step(model, optimizer, batch):
        output = model(**batch)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return output

    def scenario(compile):
        model, compiled, results = tiny(name), compile(step), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for length in (5, 7, 9, 8):
            output = compiled(model, optimizer, padded_batch(name, length))
            results.append((type(output).__name__, list(output.keys()), output.loss, output["logits"]))
        return results, model.state_dict()

    (compiled,) = assert_matches_eager(scenario, programs=None, tolerance=1e-4)
    assert compiled.stats.compiled <= {"qwen3": 4, "bert": 3, "vit": 3}.get(name, 2)


@pytest.mark.parametrize(
    ("name", "cache"), [("llama", None), ("llama", "static"), ("mistral", None), ("mistral", "static")]
)
def test_generate_around_a_compiled_forward(name, cache):
    def scenario(compile):
        model, prompts = tiny(name).eval(), padded_batch(name, 5)
        model.forward, mask = compile(model.forward), prompts["attention_mask"].flip(1)
        options = {"max_new_tokens": 24, "min_new_tokens": 24, "cache_implementation": cache, "pad_token_id": 0}
        return [model.generate(prompts["input_ids"], attention_mask=mask, **options) for _ in range(2)]

    (forward,) = assert_matches_eager(scenario, programs=None)
    assert forward.stats.compiled <= 5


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
