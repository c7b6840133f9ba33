"""Trains tiny models of transformers for three steps, plainly and with only the model compiled, and compares them.

Each is built from its default config, shrunk and without dropout. One that eager cannot train like that is left out.
"""

import argparse
import collections
import contextlib
import inspect
import logging
import multiprocessing
import random
import re
import tempfile
import warnings

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

import onerank
import onerank.lower.build  # once, for all the processes that fork from this one

TASKS = {
    "speech": ("CTC", "SPEECH_SEQ_2_SEQ", "AUDIO_CLASSIFICATION"),
    "vision and language": ("IMAGE_TEXT_TO_TEXT",),
    "vision": ("IMAGE_CLASSIFICATION",),
    "text": ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM"),
}
VOCABULARY, IMAGE_TOKEN, SIDE = 128, 100, 32
SIZES = {  # by a pattern for a setting's name
    r".*vocab_size.*": VOCABULARY,
    r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|depth": 2,
    r"(num_|n_)(attention_|key_value_|kv_)?heads?|(en|de)coder_attention_heads": 2,
    r"hidden_size|d_model|n_embd|dim|embed_dim|emb_dim|embedding_size|word_embed_proj_dim|projection_dim": 32,
    r"out_hidden_size|output_hidden_size|hidden_size_per_layer_input|(q|kv)_lora_rank|conv_pos_embeddings": 32,
    r".*intermediate_size.*|.*ffn_dim|d_ff|dff|n_inner|hidden_dim|ffn_hidden_size": 48,
    r"head_dim|d_kv|kv_channels|(max_)?source_positions|num_mel_bins|mamba_chunk_size": 16,
    r"rotary_dim": 8,
    r"(num_|n_)(local_|routed_)?experts": 4,
    r"num_experts_per_tok|moe_topk|num_conv_pos_embedding_groups": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": 128,
    r"image_size": SIDE,
    r"patch_size": 16,
    r"image_token_(id|index)": IMAGE_TOKEN,
}
MOST_PARAMETERS = 3_000_000
SECONDS = 240


def shrunk(config):
    settings = config.to_dict()
    for name, value in settings.items():
        if isinstance(inner := getattr(config, name, None), transformers.PretrainedConfig):
            settings[name] = shrunk(inner).to_dict()
        elif type(value) is float and re.search("drop", name):
            settings[name] = 0.0
        elif type(value) is int:
            size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), value)
            settings[name] = min(value, 3) if size == value and re.search(r"token_(id|index)$", name) else size
        elif isinstance(value, list) and name.endswith("layer_types"):
            settings[name] = [value[0], value[-1]]
        elif isinstance(value, list | tuple) and name in ("depths", "hidden_sizes", "conv_dim"):
            settings[name] = [1 if name == "depths" else 32] * len(value)
    if settings.get("is_encoder_decoder"):
        settings["decoder_start_token_id"] = settings.get("decoder_start_token_id") or 2
    return type(config).from_dict(settings)


def batch_for(model, kind, task):
    config, takes = model.config, inspect.signature(model.forward).parameters
    tokens = torch.randint(4, IMAGE_TOKEN, (2, 12))
    labels = torch.randint(2, (2,)) if task.endswith("CLASSIFICATION") else tokens.clone()
    batch = {"labels": labels.remainder(20)[:, :3] + 1 if task == "CTC" else labels}
    if kind == "speech":
        if model.main_input_name == "input_values":
            return batch | {"input_values": torch.randn(2, 4000)}
        features = getattr(config, "feature_projection_input_dim", None)
        return batch | {"input_features": torch.randn(2, 32, features) if features else torch.randn(2, 16, 32)}
    if kind != "text":
        batch["pixel_values"] = torch.randn(2, 3, SIDE, SIDE)
    if kind != "vision":
        batch["input_ids"] = tokens
        if "attention_mask" in takes:
            batch["attention_mask"] = (torch.arange(12) < torch.tensor([[12], [10]])).long()
    return batch


def train(name, kind, task, image_tokens, compile):
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    build = getattr(transformers, getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")[name])
    config = shrunk(transformers.AutoConfig.for_model(name))
    with torch.device("meta"):
        if sum(each.numel() for each in build(config).parameters()) > MOST_PARAMETERS:
            raise ValueError("it is still large")
    model = compile(build(config).train())
    optimizer, losses = torch.optim.SGD(model.parameters(), 1e-3), []
    batches = [batch_for(model, kind, task) for _ in range(3)]
    for batch in batches:
        if image_tokens:
            batch["input_ids"][:, 1 : 1 + image_tokens] = IMAGE_TOKEN
        optimizer.zero_grad()
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
    if not torch.stack(losses).isfinite().all():
        raise ValueError("its loss is not finite")
    gradients = {name: each.grad for name, each in model.named_parameters()}
    return model, {"losses": losses, "gradients": gradients, "state": dict(model.state_dict())}


def judge(name, kind, task, backend, report):
    wanted = None
    for image_tokens in (4, 1, 5) if kind == "vision and language" else (0,):  # how many an image stands for
        with contextlib.suppress(Exception):
            wanted = train(name, kind, task, image_tokens, lambda model: model)[1]
            break
    if wanted is None:
        return report(("left out", ""))
    report(("stopped", "its process died or hung"))
    causes, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: causes.append(
        record.getMessage().partition(": its Python")[-1] or record.getMessage()
    )
    logging.getLogger("onerank").addHandler(handler)
    try:
        with tempfile.TemporaryDirectory() as folder:
            options = {"backend": backend, "cache_dir": folder}
            model, got = train(name, kind, task, image_tokens, lambda model: onerank.compile(model, **options))
    except Exception as error:
        return report(("stopped", f"{type(error).__name__}: {error}"))
    try:
        torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-4)
    except (AssertionError, TypeError, ValueError) as error:
        return report(("wrong", str(error)))
    return report(("in parts", causes[0].rpartition("change this: ")[2]) if model.stats.in_parts else ("whole", ""))


def in_own_process(*arguments):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    (process := context.Process(target=judge, args=(*arguments, sender.send))).start()
    process.join(SECONDS)
    process.kill()
    outcome = "left out", ""
    while receiver.poll():
        outcome = receiver.recv()
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types, such as llama; the default is all")
    parser.add_argument("--backend", default="eager")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth model for text alone")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    torch.set_num_threads(1)
    models = {}
    for kind, tasks in TASKS.items():
        for task in tasks:
            for name, class_name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
                if isinstance(class_name, str) and name in (options.names or [name]):
                    models.setdefault(name, (kind, task))
    counts = collections.defaultdict(collections.Counter)
    for number, (name, (kind, task)) in enumerate(models.items()):
        if kind != "text" or number % options.every == 0:
            outcome, detail = in_own_process(name, kind, task, options.backend)
            counts[kind][outcome] += 1
            print(f"{name} ({kind}): {outcome} {' '.join(detail.split())[:500]}", flush=True)
    counts["all"] = sum(counts.values(), collections.Counter())
    print(f"transformers {transformers.__version__}, torch {torch.__version__}")
    for kind, outcomes in counts.items():
        print(f"{kind}: {dict(outcomes)}")
    return int(bool(counts["all"]["wrong"] or counts["all"]["stopped"]))


if __name__ == "__main__":
    raise SystemExit(main())
