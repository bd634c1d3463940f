"""One of two ranks that try denoisers with their own code under transformers 4.57. Each first has cases of its own."""

import json
import os
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper

from benchmarks.own_code import batches, errors, own_model, relative, shrink
from lit_loss.cli import main
from lit_loss.cli.named_code import TRUST_FLAG
from lit_loss.data.tokenizer import HuggingFaceTokenizer, tokenizer_of
from lit_loss.models import PretrainedCausalLM, PretrainedDiffusionLM
from lit_loss.strategies.weights.unread import Unread
from tests.harness import layouts
from tests.harness.exactness import FLOAT32
from tests.harness.overhead import freeze_survivors, scan_entry_points_once
from tests.harness.own_code import MASK, save_code
from tests.harness.pretrained import WORDS
from tests.harness.runs import assert_all_raise, flatten, loader_of, run

RANK = int(os.environ.get("OWN_CODE_RANK", "0"))
MICROBATCHES = [(0, 3, "padded left"), (3, 7, "packed"), (7, 9, "padded right")]
LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
SCORED = 5
ROWS = [
    torch.randint(5, 50, (n,), generator=torch.Generator().manual_seed(n)) for n in (6, 13, 9, 140, 7, 130, 8, 11, 12)
]


class WithSGD(PretrainedDiffusionLM):
    def configure_optimizers(self):
        return torch.optim.SGD([weight for weight in self.parameters() if weight.requires_grad], lr=1.0)


@dataclass(frozen=True)
class Here(layouts.Layout):
    """A layout of which this process is a rank."""

    def call(self, function):
        return [function(RANK)]


def saved(kind, name=None, **settings):
    folder = Path(f"rank-{RANK}", name or kind).absolute()
    return shrink(save_code(folder / "code", kind, **settings), folder / f"tiny_{folder.name}")


def denoiser(folder, **options):
    return PretrainedDiffusionLM(folder, trust_remote_code=True, **options)


def loss_of_row(net, row, block_size):
    """With all of a block's targets masked, by the model's own forward on the row as far as that block goes."""
    total, size, shift = 0, block_size or len(row), int(net.config.model_type == "Dream")
    places = torch.arange(len(row))
    for block in (places[-SCORED:] // size).unique():
        masked, blocks = places[-SCORED:][places[-SCORED:] // size == block], (places // size)[: (block + 1) * size]
        mask = {"attention_mask" if shift else "attention_bias": (blocks <= blocks[:, None])[None, None]}
        logits = net(row.index_fill(0, masked, MASK)[None, : len(blocks)], **mask).logits[0, masked - shift]
        logits = logits.index_fill(1, torch.tensor(MASK), -torch.inf)[:, : len(WORDS)]
        total = total + F.cross_entropy(logits, row[masked], reduction="sum")
    return total


def check_update(layout, folder, **options):
    """Each microbatch has another layout, and the second rank runs out of them."""
    module = WithSGD(folder, trust_remote_code=True, biased_rate_range=(1.0, 1.0), **options)
    assert isinstance(module.net.get_input_embeddings().weight, Unread)
    net = own_model(folder)
    if "lora" in options:
        from peft import LoraConfig, get_peft_model

        net = get_peft_model(net, LoraConfig(**LORA))
        module.net.load_state_dict(seeded_adapters(net), strict=False)
    micro = [batches(ROWS[a:b], SCORED)[name] for a, b, name in MICROBATCHES]
    own = micro if layout.ranks == 1 else (micro[:2], micro[2:])[RANK]

    def script(trainer, _):
        trainer.fit(module, loader_of(own))
        trainer.save_checkpoint(f"{layout.name}-{module.net.config.model_type}.ckpt")

    arguments = {"accumulate_grad_batches": 3, "use_distributed_sampler": False}
    (outcome,) = run(Here(**vars(layout)), script, **arguments)
    (sum(loss_of_row(net, row, options.get("block_size")) for row in ROWS) / (SCORED * len(ROWS))).backward()
    expected = -flatten(torch.zeros_like(p) if p.grad is None else p.grad for p in net.parameters())
    assert relative(outcome.weights[1] - outcome.weights[0], expected) <= FLOAT32, (layout.name, folder, options)
    return module


def seeded_adapters(net):
    """The same on every rank."""
    generator, adapters = torch.Generator().manual_seed(0), {}
    for name, weight in net.named_parameters():
        if weight.requires_grad:
            adapters[name] = weight.data.normal_(0, 0.3, generator=generator)
    return adapters


def check_alone(folder):
    """The script that users run on the real files, and then a checkpoint, generation and the source's dtype."""
    scratch = Path(folder).parent
    found = errors(folder, scratch)
    assert all(error <= FLOAT32 for error in found.values()), found
    torch.backends.cuda.enable_mem_efficient_sdp(True)
    assert denoiser(folder).output_head() is not None
    assert torch.backends.cuda.mem_efficient_sdp_enabled()

    ids, module = ROWS[1][None], check_update(layouts.ONE_DEVICE, folder, lora=LORA, save_frozen=False, block_size=3)
    path = f"one_device-{module.net.config.model_type}.ckpt"
    again = WithSGD.load_from_checkpoint(path)
    assert again.end_token_id == WORDS.index("[SEP]")  # which fills up a last block, and ends generation
    assert again.shift_logits == (module.net.config.model_type == "Dream")
    assert torch.equal(again(ids), module(ids))
    prompts = batches(ROWS[:3], 0)["padded left"]
    options = {"max_new_tokens": 5, "temperature": 0.0, "sampler": "confidence"}
    together = module.generate(prompts["input_ids"], attention_mask=prompts["attention_mask"], **options)
    for row, found in zip(ROWS, together, strict=False):
        assert torch.equal(found[-5:], module.generate(row[None], **options)[0, -5:])

    half = denoiser(folder, dtype="auto")
    assert relative(half(ids).float(), own_model(folder)(ids).logits) < 0.05
    assert half.net.dtype == torch.bfloat16


def check_vocabularies(folder):
    assert tokenizer_of(folder, denoiser(folder)).start_id == WORDS.index("[PAD]")
    ids = ROWS[0][None]
    tied = denoiser(saved("llada", "tied", weight_tying=True))
    tied.save_pretrained("tied")
    assert torch.equal(own_model("tied")(ids).logits, tied(ids))
    grown = denoiser(folder)
    grown._add_tokens([70])
    grown.save_pretrained("grown")
    assert own_model("grown")(ids).logits.shape[-1] == 71


def check_tokenizer_in_python():
    """As Dream's is. Text that spells out a special token stays text, and an ordinary added token stays a token."""
    Path("vocab.json").write_text(json.dumps({character: i for i, character in enumerate("am<>")}))
    Path("merges.txt").write_text("#version: 0.2\n")
    slow = transformers.GPT2Tokenizer("vocab.json", "merges.txt", mask_token="<m>")
    slow.add_tokens(["<new>"])
    slow.save_pretrained("slow")
    tokenizer = HuggingFaceTokenizer("slow", use_fast=False)
    assert tokenizer.encode_many(["a<m>", "<new>"]) == [[0, 2, 1, 3], [len(slow) - 1]]
    assert tokenizer.encode("a<m>", parse_markers=True) == [0, slow.mask_token_id]


def check_refusals(llada, dream):
    for folder, options, text in [
        (llada, {"shift_logits": True}, "trained with shift_logits=False"),
        (llada, {"mask_token_id": 9}, f"trained with mask_token_id={MASK}"),
        (llada, {"compile": True}, "Leave compile out"),
        (dream, {"attn_implementation": "flash_attention_2"}, "Leave attn_implementation out"),
    ]:
        with pytest.raises(ValueError, match=text):
            denoiser(folder, **options)
    assert denoiser(dream, shift_logits=False).shift_logits  # the default, which the command always passes
    with pytest.raises(ValueError, match="trust_remote_code"):
        PretrainedDiffusionLM(dream)
    with pytest.raises(ValueError, match="Use PretrainedDiffusionLM"):
        PretrainedCausalLM(llada, trust_remote_code=True)
    Path("llama").mkdir()
    Path("llama/config.json").write_text(json.dumps({"model_type": "llama"}))
    for kind in (PretrainedCausalLM, PretrainedDiffusionLM):
        with pytest.raises(ImportError, match=r'4\.57\.\d+ is installed.*pip install "transformers>=5"'):
            kind("llama")
    misnamed = saved("unknown", shift_logits=False)
    for auto_class in ("AutoModelForCausalLM", "AutoModelForMaskedLM"):  # as the error advises
        settings = json.loads(Path(misnamed, "config.json").read_bytes())
        settings["auto_map"] = {"AutoConfig": "modeling.Config", auto_class: "modeling.Denoiser"}
        Path(misnamed, "config.json").write_text(json.dumps(settings))
        if auto_class == "AutoModelForCausalLM":
            with pytest.raises(ImportError, match="rename AutoModelForCausalLM to AutoModelForMaskedLM"):
                denoiser(misnamed)
    assert denoiser(misnamed).mask_token_id == MASK
    for kind in CheckpointImpl:
        module = denoiser(llada)
        module.net.layers[1] = checkpoint_wrapper(module.net.layers[1], kind)
        with pytest.raises(ValueError, match="gradient_checkpointing=True"):
            module(ROWS[0][None])


def check_command(folder):
    Path("text.txt").write_text("a b c\n\nd e the f\n\n" * 4)
    model = {"model_name": folder, "trust_remote_code": True, "lora": LORA}
    data = {"dataset": "text.txt", "tokenizer_name": folder, "max_length": 16, "val_fraction": 0, "test_fraction": 0}
    config = {
        "model": {"class_path": "lit_loss.models.PretrainedDiffusionLM", "init_args": model},
        "data": {"class_path": "lit_loss.data.TextDataModule", "init_args": data},
        "trainer": {"max_steps": 1, "logger": False, "enable_progress_bar": False, "accelerator": "cpu"},
    }
    Path("run.yaml").write_text(json.dumps(config))
    main(["fit", "--config", "run.yaml"])
    (path,) = Path("checkpoints").glob("*.ckpt")
    main(["export", "--ckpt_path", str(path), "--output", "exported", "--config", "run.yaml", TRUST_FLAG])
    trained, ids = PretrainedDiffusionLM.load_from_checkpoint(path), ROWS[0][None]
    assert relative(own_model("exported")(ids).logits, trained(ids)) <= FLOAT32
    assert denoiser("exported").shift_logits


def check_engines(llada, dream):
    os.environ.update(RANK=str(RANK), LOCAL_RANK=str(RANK), WORLD_SIZE="2")
    import_module("deepspeed")
    freeze_survivors()
    check_update(layouts.DDP, llada, lora=LORA, gradient_checkpointing=True)
    check_update(layouts.DDP, dream, block_size=4)
    check_update(layouts.FSDP, llada, block_size=4, gradient_checkpointing=True)
    check_update(layouts.FSDP, dream, lora=LORA)
    check_update(layouts.ZERO_2, llada)
    check_update(layouts.ZERO_3, dream, gradient_checkpointing=True)
    check_update(layouts.ZERO_3, llada, lora=LORA, block_size=4)
    loader = loader_of([batches(ROWS[:2], SCORED)["packed"]])
    for layout in (layouts.TENSOR, layouts.SEQUENCE):
        outcomes = run(Here(**vars(layout)), lambda trainer, _: trainer.fit(denoiser(dream), loader), may_fail=True)
        assert_all_raise(outcomes, ValueError, "sequence_parallel_size at 1")


def check_all():
    assert transformers.__version__.startswith("4.57."), "Run scripts/test, which installs transformers 4.57 in .venv."
    scan_entry_points_once()
    llada, dream = saved("llada"), saved("Dream")
    try:
        check_alone((llada, dream)[RANK])
        if RANK == 0:
            check_vocabularies(llada)
            check_tokenizer_in_python()
            check_refusals(llada, dream)
        else:
            check_command(dream)
    finally:  # or the other rank would wait for this one
        check_engines(llada, dream)
    print("All cases passed.")
