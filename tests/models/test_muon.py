"""Muon for a shipped module's hidden matrices, with AdamW for the rest."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch.distributed.tensor import DTensor

from lit_loss.data import collate_padded
from lit_loss.models import CausalLM, DiffusionLM, PretrainedCausalLM, PretrainedMaskedLM
from lit_loss.models.transformer import Transformer
from tests.harness.command import CONFIGS, ON_CPU, lit_loss
from tests.harness.exactness import FLOAT32, relative_error
from tests.harness.layouts import FSDP, ONE_DEVICE, TENSOR, ZERO_0, ZERO_3, on
from tests.harness.pretrained import save_decoder, save_encoder
from tests.harness.runs import assert_all_raise, flatten, loader_of, run

SIZES = {"vocab_size": 16, "width": 8, "layers": 1, "heads": 2}
RATE, DECAY = 0.1, 0.25
ROWS = [[(3 * row + i * i) % 16 for i in range(length)] for row, length in enumerate([9, 2, 14, 5, 3, 11, 7])]


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


@dataclass
class Steps:
    """By name, for each update."""

    weights: list = field(default_factory=list)
    gradients: list = field(default_factory=list)  # as each optimizer is given them


def train(layout, *, load=None, save=None, optimizer="Muon", **arguments):
    def script(trainer, rank):
        torch.manual_seed(0)
        module = CausalLM(**SIZES, optimizer=optimizer, learning_rate=RATE, weight_decay=DECAY, warmup_steps=2)
        steps = Steps()

        def note(optimizer, *_):
            own = {id(p) for group in optimizer.param_groups for p in group["params"]}
            if isinstance(optimizer, torch.optim.Muon):
                steps.gradients.append({})
            steps.gradients[-1] |= {n: whole(p.grad) for n, p in module.net.named_parameters() if id(p) in own}

        def start():
            for each in trainer.optimizers[0].optimizers:
                each.register_step_pre_hook(note)

        def note_weights(*_):
            steps.weights.append({name: whole(p) for name, p in module.net.named_parameters()})

        module.on_train_start, module.on_train_epoch_start, module.on_train_end = start, note_weights, note_weights
        own = ROWS[rank :: layout.ranks]
        trainer.fit(module, loader_of(map(collate_padded, [own[:1], own[1:]])), ckpt_path=load)
        if save:
            trainer.save_checkpoint(save)
        return steps

    return run(layout, script, use_distributed_sampler=False, accumulate_grad_batches=2, **arguments)


def gradient_at(weights):
    net = Transformer(**SIZES).double()
    net.load_state_dict(weights)
    rows = list(map(torch.tensor, ROWS))
    logits = torch.cat([net(row[None])[0, :-1, :16] for row in rows])
    F.cross_entropy(logits, torch.cat([row[1:] for row in rows])).backward()
    return {name: parameter.grad for name, parameter in net.named_parameters()}


def replay(steps, rates):
    """What plain PyTorch's two optimizers change, given the same weights and gradients."""
    own = {name: torch.nn.Parameter(values.clone()) for name, values in steps.weights[0].items()}
    hidden = [p for name, p in own.items() if name.startswith("blocks") and p.ndim == 2]
    outer, vectors = [own["embedding.weight"], own["head.weight"]], [p for p in own.values() if p.ndim == 1]
    groups = [{"params": outer, "weight_decay": DECAY}, {"params": vectors, "weight_decay": 0}]
    optimizers = torch.optim.Muon(hidden, weight_decay=DECAY), torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for weights, gradients, rate in zip(steps.weights, steps.gradients, rates, strict=False):
        for name, parameter in own.items():
            parameter.data, parameter.grad = weights[name].clone(), gradients[name]
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
        yield {name: parameter.detach() - weights[name] for name, parameter in own.items()}


@on(ONE_DEVICE, ZERO_0, FSDP, TENSOR)
def test_it_gets_the_windows_gradient_orthogonalizes_whole_matrices_and_resumes(layout, tmp_path):
    stop = LambdaCallback(on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", True))
    steps = train(layout, max_epochs=3, callbacks=[stop], save=tmp_path / "saved")[0].result
    resumed = train(layout, max_epochs=3, load=tmp_path / "saved")[0].result
    steps = Steps(steps.weights[:-1] + resumed.weights, steps.gradients + resumed.gradients)
    rates = [RATE * 0.5, RATE * (0.55 + 0.45 / 2), RATE * (0.55 - 0.45 / 2)]  # the warm-up, and the cosine
    updates = zip(steps.weights[:-1], steps.weights[1:], steps.gradients, replay(steps, rates), strict=True)
    for old, new, received, changes in updates:
        expected = gradient_at(old)
        assert relative_error(flatten(received[name] for name in expected), flatten(expected.values())) <= FLOAT32
        for name, change in changes.items():
            assert relative_error(new[name] - old[name], change) <= FLOAT32, name


def groups_of(module):
    """The names in each optimizer's groups, with the class, the peak rate and the decay."""

    def script(trainer, rank):
        trainer.fit(module, loader_of([collate_padded([[5, 6, 7, 8, 9, 10, 11, 12]] * 4)]))
        names = {id(parameter): name for name, parameter in module.named_parameters()}
        optimizers = getattr(trainer.optimizers[0], "optimizers", trainer.optimizers)
        return {
            (type(each).__name__, group["initial_lr"], group["weight_decay"]): {names[id(p)] for p in group["params"]}
            for each in optimizers
            for group in each.param_groups
        }

    outcome = run(ONE_DEVICE, script)[0]
    assert outcome.warned("is not used") == all(kind == "Muon" for kind, *_ in outcome.result)  # the module's rate
    assert outcome.global_step == 1
    return outcome.result


def pretrained(architecture, **options):
    if architecture == "distilbert":
        return lambda **own: PretrainedMaskedLM(save_encoder("model"), **options, **own)
    return lambda **own: PretrainedCausalLM(save_decoder("model", architecture), **options, **own)


@pytest.mark.parametrize(
    ("build", "outer"),
    [
        (partial(DiffusionLM, width=8, layers=1), ("embedding", "head.weight")),
        (pretrained("gpt2"), ("wte", "wpe")),
        (pretrained("mixtral"), ("embed_tokens", "lm_head", "experts")),
        (pretrained("distilbert"), ("_embeddings",)),
        (pretrained("llama", lora={"r": 2}), ()),
        (
            pretrained("llama", lora={"r": 2, "target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
            ("embed", "head"),
        ),
        (pretrained("llama", lora={"r": 2, "modules_to_save": ["lm_head"]}), ("lm_head",)),
    ],
    ids=["diffusion", "gpt2", "experts", "encoder", "lora", "lora_on_the_ends", "lora_and_a_whole_head"],
)
def test_muon_takes_the_hidden_matrices_at_its_own_rate_and_adamw_the_rest(build, outer):
    module = build(optimizer=partial(torch.optim.Muon, lr=0.02), learning_rate=RATE, weight_decay=DECAY)
    found, trained = groups_of(module), {name: p for name, p in module.named_parameters() if p.requires_grad}
    matrices = {name for name, parameter in trained.items() if parameter.ndim > 1}
    of_adamw = {name for name in matrices if any(part in name for part in outer)}
    expected = {
        ("Muon", 0.02, DECAY): matrices - of_adamw,
        ("AdamW", RATE, DECAY): of_adamw,
        ("AdamW", RATE, 0): trained.keys() - matrices,
    }
    assert found == {key: names for key, names in expected.items() if names}


def test_a_model_without_a_trained_hidden_matrix_is_refused():
    module = CausalLM(**SIZES, optimizer="Muon")
    module.net.blocks.requires_grad_(False)
    with pytest.raises(ValueError, match="none is trained"):
        groups_of(module)


def test_flat_partitions_are_refused_on_every_rank():
    assert_all_raise(train(ZERO_3, may_fail=True), ValueError, "Muon looks at each parameter as a whole", "exact_fsdp")


def test_the_shipped_overlay_resumes_from_its_checkpoint_alone():
    def fit(folder, *flags):
        lit_loss("fit", *flags, *ON_CPU, f"--trainer.default_root_dir={folder}", "--trainer.limit_val_batches=0")
        return next(Path(folder).rglob("*.ckpt"))

    run_of = [f"--config={CONFIGS / name}.yaml" for name in ("causal_lm", "muon")] + ["--model.width=8"]
    first = fit("first", *run_of, "--trainer.max_steps=1")
    flags = "--trainer.max_steps=2", "--trainer.accumulate_grad_batches=2", "--trainer.devices=1"
    state = torch.load(fit("second", f"--ckpt_path={first}", *flags))["optimizer_states"][0]
    assert [(g.get("adjust_lr_fn"), g["initial_lr"], g["weight_decay"]) for g in state["param_groups"]] == [
        ("match_rms_adamw", 0.003, 0.1),
        (None, 0.003, 0.1),
        (None, 0.003, 0),
    ]
    assert {int(entries["step"]) for entries in state["state"].values() if "step" in entries} == {2}


def test_a_resume_with_adamw_alone_is_refused():
    train(ONE_DEVICE, save="saved.ckpt")
    with pytest.raises(ValueError, match="Give the optimizers of that run"):
        train(ONE_DEVICE, load="saved.ckpt", optimizer=None, max_epochs=2)
