"""Checks a denoiser's own code, such as LLaDA's or Dream's, with tiny random weights. It needs transformers 4.57.

A folder holds the model's files without its weights: the code, config.json and the tokenizer. The code is run.
"""

import argparse
import itertools
import json
import math
import shutil
import tempfile
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

from lit_loss.models import PretrainedDiffusionLM
from lit_loss.models.hugging_face.own_code import own_auto_class

# By the names that LLaDA, Dream and their relatives have for them.
SIZES = dict.fromkeys(["d_model", "hidden_size", "mlp_hidden_size", "intermediate_size"], 16)
SIZES |= dict.fromkeys(["n_layers", "num_hidden_layers", "n_heads", "num_attention_heads", "n_kv_heads"], 2)
SIZES |= dict.fromkeys(["dense_intermediate_size", "expert_intermediate_size"], 16)
SIZES |= {"num_key_value_heads": 1, "num_experts": 4, "num_experts_per_tok": 2}
FOR_EACH_LAYER = ("layer_types", "moe_layer_freq")
TOLERANCE = 1e-4


def shrink(source, folder):
    """Write the model of ``source`` with tiny random weights."""
    from safetensors.torch import save_file
    from transformers import AutoConfig

    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(".*", "*.safetensors*", "*.bin*"))
    settings = json.loads((folder / "config.json").read_bytes())
    settings |= {name: size for name, size in SIZES.items() if name in settings}
    settings |= {name: settings[name][:2] for name in FOR_EACH_LAYER if isinstance(settings.get(name), list)}
    (folder / "config.json").write_text(json.dumps(settings))
    config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
    net = _auto_class(config).from_config(config, trust_remote_code=True, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    for weight in net.parameters():  # large, so that any token or position that gets in shows
        weight.data.normal_(float(weight.ndim == 1) / 2, 0.3, generator=generator)
    tied = dict(net.named_parameters(remove_duplicate=False)).keys() - dict(net.named_parameters()).keys()
    weights = {name: weight for name, weight in net.state_dict().items() if name not in tied}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)


def own_model(folder):
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
    return _auto_class(config).from_pretrained(folder, trust_remote_code=True, dtype=torch.float32)


def _auto_class(config):
    import transformers

    return getattr(transformers, own_auto_class(config))


def own_bound(net, row, scored, module):
    """The bound of a row's last ``scored`` tokens over all maskings, from the model's own forward on the row alone."""
    total, shift = 0, int(net.config.model_type == "Dream")
    # The module's mask, since some models name theirs only in the tokenizer.
    columns = [i for i in range(module.vocab_size) if i != module.mask_token_id]
    for count in range(1, scored + 1):
        for masked in map(torch.tensor, itertools.combinations(range(len(row) - scored, len(row)), count)):
            logits = net(row.index_fill(0, masked, module.mask_token_id)[None]).logits[0, masked - shift]
            log_probs = logits[range(count), row[masked]] - logits[:, columns].logsumexp(-1)
            total = total + log_probs.sum() / (count * math.comb(scored, count))
    return total


def batches(rows, scored):
    """The rows padded on either side, and in one pack."""
    entries = {
        "input_ids": (rows, 0),
        "labels": ([row.masked_fill(torch.arange(len(row)) < len(row) - scored, -100) for row in rows], -100),
        "attention_mask": (list(map(torch.ones_like, rows)), 0),
    }
    padded = {
        f"padded {side}": {key: pad_sequence(parts, True, fill, side) for key, (parts, fill) in entries.items()}
        for side in ("right", "left")
    }
    pack = {key: torch.cat(parts)[None] for key, (parts, _) in entries.items()}
    return padded | {"packed": pack | {"position_ids": torch.cat([torch.arange(len(row)) for row in rows])[None]}}


def relative(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def gradient_of(value, net):
    return torch.cat(
        [part.flatten() for part in torch.autograd.grad(value, list(net.parameters()), materialize_grads=True)]
    )


def errors(folder, scratch):
    """The relative error of each check, by its name."""
    net, found = own_model(folder), {}
    module = PretrainedDiffusionLM(folder, trust_remote_code=True, gradient_checkpointing=True)
    generator = torch.Generator().manual_seed(0)
    for size, lengths in {"short": (4, 9, 6), "long": (5, 300, 40)}.items():  # long rows are taken apart
        rows = [torch.randint(5, 30, (length,), generator=generator) for length in lengths]
        with torch.no_grad():
            bounds = torch.stack([own_bound(net, row, 2, module) for row in rows])
        expected = gradient_of(sum(net(row[None]).logits.square().sum() for row in rows), net)
        for layout, batch in batches(rows, 2).items():
            value = module.log_likelihood(**batch, draws="exact").value
            found[f"bound, {size}, {layout}"] = relative(value, bounds.view(len(value), -1).sum(1))
            logits = module.token_logits(batch)[batch["attention_mask"] == 1]
            found[f"gradient, {size}, {layout}"] = relative(gradient_of(logits.square().sum(), module), expected)

    # The model's own forward knows no blocks, but a row's first block is all that it sees.
    by_blocks = PretrainedDiffusionLM(folder, trust_remote_code=True, block_size=4)
    ids = rows[1][None, :12]
    value = by_blocks.log_likelihood(
        ids, ids.index_fill(1, torch.tensor([0, *range(4, 12)]), -100), draws="exact"
    ).value
    found["bound, first block"] = relative(value, own_bound(net, ids[0, :4], 3, module))

    prompts = [row[:length] for row, length in zip(rows, (2, 7, 4), strict=True)]
    batch, options = batches(prompts, 0)["padded left"], {"max_new_tokens": 1, "temperature": 0.0}
    drawn = module.generate(batch["input_ids"], attention_mask=batch["attention_mask"], **options)[:, -1]
    likeliest = [_likeliest_next(net, prompt, module) for prompt in prompts]
    found["generation, padded left"] = (drawn != torch.stack(likeliest)).float().mean().item()

    lora = {"r": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    tuned = PretrainedDiffusionLM(folder, trust_remote_code=True, lora=lora)
    tuned.save_pretrained(scratch / "merged")
    tuned.save_pretrained(scratch / "adapter", merge_lora=False)
    found["export, in transformers"] = relative(own_model(scratch / "merged")(ids).logits, tuned(ids))
    for name in ("merged", "adapter"):
        again = PretrainedDiffusionLM(scratch / name, trust_remote_code=True)
        values = (each.log_likelihood(ids, draws=2).value for each in (again, tuned))
        found[f"export, {name}"] = relative(*values)
    return found


def _likeliest_next(net, prompt, module):
    mask_id = torch.tensor([module.mask_token_id])
    logits = net(torch.cat([prompt, mask_id])[None]).logits[0, -1 - int(net.config.model_type == "Dream")]
    return logits.index_fill(0, mask_id, -math.inf)[: module.vocab_size].argmax()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    is_exact = True
    for source in parser.parse_args(arguments).folders:
        with tempfile.TemporaryDirectory() as scratch:
            found = errors(shrink(source, Path(scratch, "tiny")), Path(scratch))
        print(source, *(f"  {name:32} {error:.1e}" for name, error in found.items()), sep="\n")
        is_exact &= all(error <= TOLERANCE for error in found.values())
    if not is_exact:
        raise SystemExit(f"An error is above {TOLERANCE}.")


if __name__ == "__main__":
    main()
