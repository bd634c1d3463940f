"""Every block of Python in the README and the manual is run, and every function in it is called.

A test that is marked ``@runs("page#heading")`` supplies what that block needs, and checks what the page says of it.
A block that no test names must be a whole program.
"""

import re
from difflib import SequenceMatcher
from fractions import Fraction
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import yaml
from torch import nn
from transformers import AutoTokenizer

from lit_loss import MaskedDiffusionMixin, NormalizedLossMixin, TokenLossMixin
from lit_loss.data import TextDataModule, collate_padded
from lit_loss.models import PretrainedCausalLM
from tests.harness.docs import Block, blocks_in
from tests.harness.exactness import FLOAT32, assert_exact, relative_error
from tests.harness.launch import ROOT, launch
from tests.harness.layouts import DDP, ENGINES, ONE_DEVICE, SEQUENCE, TENSOR, on
from tests.harness.pool import on_ranks
from tests.harness.pretrained import save_decoder
from tests.harness.runs import flat_weights, flatten, loader_of, run
from tests.harness.tasks import Tokens, ragged_shards

PYTHON, DIFFS = blocks_in("python"), blocks_in("diff")
PLAIN = PYTHON["moving#moving-a-module-over"]
FIVE_LINES, IN_PLACE, IN_README = "moving#in-five-lines", "moving#in-place", "README#lit_loss"
WORKED_EXAMPLE = "how-it-works#run-it"
ROWS = [torch.randint(5, 60, (n,), generator=torch.Generator().manual_seed(n)) for n in (2, 12, 3, 9, 4, 15)]
SHIFTED = {"input_ids": slice(-1), "labels": slice(1, None)}  # before padding
_named = set()


def runs(name):
    """Hand the test this block as ``block``."""
    _named.add(name)
    return pytest.mark.parametrize("block", [name], indirect=True)


@pytest.fixture
def block(request, tmp_path):
    watched = PYTHON[request.param].watched(tmp_path / "calls")
    torch.manual_seed(0)
    yield watched
    assert not watched.uncalled(), f"Nothing calls these functions of {watched.name}. Write a test that @runs it."


def token_mean(logits_of, rows=ROWS):
    """The next token's cross-entropy in plain PyTorch, one unpadded row at a time."""
    total = sum(F.cross_entropy(logits_of(row[None, :-1])[0], row[1:], reduction="sum") for row in rows)
    return total / sum(len(row) - 1 for row in rows)


def sgd_change(module, objective):
    return -flatten(torch.autograd.grad(objective(module), list(module.parameters()), materialize_grads=True))


def assert_one_window_follows(objective, make_module, shards, layout=ONE_DEVICE):
    """An SGD step on ``shards[rank][microbatch]`` is that of ``objective(module)``. Returns what it logged."""

    def module():
        torch.manual_seed(0)
        made = make_module()
        made.configure_optimizers = lambda: torch.optim.SGD(made.parameters(), lr=1.0)
        return made

    def script(trainer, rank):
        trainer.fit(module(), loader_of(shards[rank]))

    outcome = run(layout, script, accumulate_grad_batches=len(shards[0]), use_distributed_sampler=False)[0]
    before, after = outcome.weights
    assert relative_error(after - before, sgd_change(module(), objective)) <= FLOAT32
    return outcome.updates[0]


def in_pairs(collate=collate_padded):
    return [[collate(ROWS[i : i + 2]) for i in range(0, len(ROWS), 2)]]


def changed_lines(old, new):
    """Each line that is added, changed or deleted, once. Blank ones are left out."""
    old, new = ([line for line in block.code.splitlines() if line.strip()] for block in (old, new))
    edits = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    return sum(max(old_end - i, new_end - j) for kind, i, old_end, j, new_end in edits if kind != "equal")


def errors_on_two_ranks(program):
    """The relative errors of a GPT program's one update, and of the two losses that it logs."""

    def on_rank(rank):
        ran = program.run()
        return flat_weights(ran.model), {k: v.item() for k, v in ran.trainer.callback_metrics.items()}, ran.rows

    (after, logged, rows), _ = on_ranks(2, on_rank)
    plain = PLAIN.definitions()
    torch.manual_seed(0)
    net = plain.GPT().double()
    before, expected = flat_weights(net), sgd_change(net, lambda net: token_mean(net, rows[::2]))
    assert expected.norm() >= 0.01 * before.norm(), "The step is too small to show an error."
    losses = {"train_loss": token_mean(net, rows[::2]).item()}
    torch.nn.utils.vector_to_parameters(after, net.parameters())
    losses["val_loss"] = token_mean(net, rows[1::2]).item()
    return relative_error(after - before, expected), *(abs(logged[name] / loss - 1) for name, loss in losses.items())


@pytest.fixture
def moved():
    return PLAIN.patched(DIFFS[FIVE_LINES]).definitions()


@runs(PLAIN.name)
def test_the_plain_gpt_is_not_exact(block):
    assert "lit_loss" not in block.code
    assert min(errors_on_two_ranks(block)) > 1000 * FLOAT32


@pytest.mark.parametrize(("diff", "lines"), [(FIVE_LINES, 5), (IN_PLACE, 4 + 9)])
def test_the_moved_gpt_is_exact_and_differs_by_so_many_lines(diff, lines):
    program = PLAIN.patched(DIFFS[diff])
    assert changed_lines(PLAIN, program) == lines
    assert max(errors_on_two_ranks(program)) <= FLOAT32


def test_the_readme_shows_the_five_lines_and_no_diff_is_left_out():
    def edits(name):
        return [line for line in DIFFS[name].code.splitlines() if line[:1] in "+-" and line[1:]]

    assert edits(IN_README) == edits(FIVE_LINES)
    assert set(DIFFS) == {FIVE_LINES, IN_PLACE, IN_README}


@runs("README#check-your-own-set-up")
def test_verify_finds_the_plain_gpts_mean_of_means(block, moved, capsys):
    block.run(GPT=moved.GPT, rows=ROWS * 4, collate=moved.collate)
    assert "failed: mean of means" in capsys.readouterr().out


def worked_example():
    """The page's text, and the cells of its table of rows and of its table of factors, headers included."""
    text = (ROOT / "docs/how-it-works.md").read_text("utf-8")
    lines = (table.splitlines() for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE)[:2])
    return text, *([line.strip("| ").split(" | ") for line in table if "---" not in line] for table in lines)


@runs(WORKED_EXAMPLE)
def test_the_worked_example_prints_the_pages_results(block):
    Path("program.py").write_text(block.source(), "utf-8")
    (output,) = launch(["program.py"])
    printed = re.findall(r"\w+ under \w+: -?[\d.]+", output)
    assert printed == blocks_in("text")[WORKED_EXAMPLE].code.splitlines()

    text, (_, *table), _ = worked_example()
    stock, without_mixin, exact = (float(line.split()[-1]) for line in printed)
    sums = re.findall(r"\(?([\d.]+(?: \+ [\d.]+)+)(?:\) / (\d+))? = \*\*([\d.]+)\*\*", text)
    assert [float(result) for *_, result in sums] == [exact, stock, without_mixin, exact]
    for parts, divisor, result in sums:
        assert round(sum(map(float, parts.split(" + "))) / int(divisor or 1), 2) == float(result)
    rows = block.definitions().rows
    for (_, tokens, *figures), row in zip(table, rows, strict=True):
        assert list(map(float, tokens.split(", "))) == row.tolist()
        assert list(map(float, figures)) == [row.sum().item(), len(row), row.mean().item()]
    total, count = int(torch.cat(rows).sum()), len(torch.cat(rows))
    assert f"{total} / {count} = {exact}" in (ROOT / "docs/window.svg").read_text("utf-8")


def test_the_worked_examples_factors_are_those_of_a_real_window():
    program = PYTHON[WORKED_EXAMPLE]

    def on_rank(_):
        defined, seen = program.definitions(), []

        class Watched(defined.Exact):
            def training_step(self, batch):
                loss = super().training_step(batch)
                seen.append([batch.sum().item(), loss.item()])
                return loss

            def on_train_batch_end(self, outputs, *_):  # Lightning has divided this by K
                seen[-1].insert(2, outputs["loss"].item())

        module = Watched()
        module.w.register_hook(lambda gradient: seen[-1].append(gradient.item()))  # before DDP averages it
        options = {"accelerator": "cpu", "devices": 2, "accumulate_grad_batches": 2, "max_epochs": 1}
        L.Trainer(strategy="exact_ddp", **options).fit(module)
        return seen, 1 - module.w.item()

    (first, gradient), (second, _) = on_ranks(2, on_rank)
    _, _, (header, *table) = worked_example()
    factors = [Fraction(cell.split(" = ")[1]) for cell in header[3:]]
    for (_, name, *cells), seen in zip(table, first + second, strict=True):
        values = list(map(float, cells))
        assert values[:4] == pytest.approx(seen)
        own = [*factors[:2], 0 if name == "Filler" else factors[2], factors[3]]
        assert values[1:] == pytest.approx([value * factor for value, factor in zip(values[:-1], own, strict=True)])
    assert sum(float(cells[-1]) for cells in table) == pytest.approx(gradient)


def test_a_subclass_keeps_the_names_of_its_base(moved):
    for module in (moved.ExactGPT(shift=True, vocab_size=512), moved.ExactGPT(512, shift=True)):
        assert module.head.out_features == 512

    class Saves(moved.GPT):
        def __init__(self, vocab_size=64):
            super().__init__(vocab_size)
            self.save_hyperparameters()

        def generate(self): ...

    class Sets(moved.GPT):
        def __init__(self):
            L.LightningModule.__init__(self)
            self.vocab_size = 100

    exact = type("Exact", (TokenLossMixin, Saves), {})
    assert exact(shift=True).hparams.vocab_size == 64
    assert exact.generate is Saves.generate
    assert moved.ExactGPT.generate is TokenLossMixin.generate
    assert type("Exact", (TokenLossMixin, Sets), {})(shift=True).vocab_size == 100
    assert PLAIN.patched(DIFFS[IN_PLACE]).definitions().GPT(vocab_size=512).head.out_features == 512

    class Computes(moved.GPT):
        vocab_size = property(lambda self: self.head.out_features)

    assert type("Exact", (TokenLossMixin, Computes), {})(shift=True, vocab_size=70).vocab_size == 70
    assert moved.ExactGPT(shift=False).vocab_size is None  # it may predict tags

    class Smooths(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.label_smoothing = 0.1

    with pytest.raises(TypeError, match="sets `label_smoothing`"):
        type("Exact", (TokenLossMixin, Smooths), {})(shift=True)

    class HasContext(L.LightningModule):
        def __init__(self, block_size): ...

    with pytest.raises(TypeError, match=r"`HasContext.__init__` takes `block_size`"):
        type("Exact", (MaskedDiffusionMixin, HasContext), {})


@runs("moving#tuple-batches")
def test_shifted_tuples_take_five_lines_too(block, moved):
    def collate(rows):
        batch = moved.collate(rows)
        return batch["input_ids"][:, :-1], batch["labels"][:, 1:]

    first = tuple(moved.collate([row[part] for row in ROWS])[key] for key, part in SHIFTED.items())
    assert_one_window_follows(token_mean, lambda: block.run(ExactGPT=moved.ExactGPT).model, in_pairs(collate))
    code = PLAIN.patched(DIFFS[FIVE_LINES]).code.replace("model = ExactGPT(shift=True)\n", block.code)
    assert "batch_keys" in code
    assert changed_lines(PLAIN, Block("tuples", "python", code)) == 5
    for options, text in (
        ({"shift": True, "batch_keys": ("input_ids", "labels")}, "two tokens ahead"),
        ({"shift": True, "batch_keys": ("input_ids", "y")}, "batch_keys has `y`"),
    ):
        (outcome,) = run(ONE_DEVICE, lambda trainer, _, o=options: trainer.fit(moved.ExactGPT(**o), loader_of([first])))
        assert outcome.warned(text)
    with pytest.raises(ValueError, match="has 3 parts"):
        block.run(ExactGPT=moved.ExactGPT).model.loss_terms((*first, first[0]))


@runs("moving#a-hugging-face-model")
@pytest.mark.parametrize("has_forward", [False, True])
def test_a_hugging_face_model_gets_its_own_loss_of_one_batch(block, has_forward):
    from transformers import AutoModelForCausalLM

    class Wrapper(TokenLossMixin, L.LightningModule):
        def __init__(self):
            super().__init__(shift=True)
            self.model = AutoModelForCausalLM.from_pretrained(folder).train()

        def forward(self, **inputs):
            return self.model(**inputs)

    def loss(module):
        return module.model(**collate_padded(ROWS)).loss

    folder, by_logits = save_decoder("llama"), block.as_methods_of(Wrapper)
    batch = collate_padded(ROWS)
    assert torch.equal(by_logits().token_logits(batch), Wrapper().token_logits(batch))
    assert_one_window_follows(loss, Wrapper if has_forward else by_logits, in_pairs())


@runs("moving#a-penalty")
def test_a_penalty_keeps_its_scale(block, moved):
    gpt = block.as_methods_of(moved.ExactGPT)
    assert_one_window_follows(
        lambda net: token_mean(net) + 0.01 * net.head.weight.square().sum(), lambda: gpt(shift=True), in_pairs()
    )


@runs("moving#logged-names")
def test_logged_values_are_renamed_or_silenced(block, moved):
    gpt = block.as_methods_of(moved.ExactGPT)(shift=True)
    (outcome,) = run(ONE_DEVICE, lambda trainer, _: trainer.validate(gpt, loader_of(in_pairs()[0]), verbose=False))
    assert set(outcome.result[0]) == {"val/loss", "val/perplexity"}


@runs("moving#old-checkpoints")
def test_checkpoints_move_both_ways(block, moved):
    def train(module, save, epochs, load=None):
        def script(trainer, _):
            trainer.fit(module, loader_of(in_pairs()[0]), ckpt_path=load)
            trainer.save_checkpoint(save)

        return run(ONE_DEVICE, script, max_epochs=epochs)[0]

    old = train(moved.GPT(), "old.ckpt", 1)
    assert torch.equal(flat_weights(block.run(ExactGPT=moved.ExactGPT).model), old.weights[-1])
    new = train(moved.ExactGPT(shift=True), "new.ckpt", 2, load="old.ckpt")
    assert torch.equal(new.weights[0], old.weights[-1])
    assert (old.global_step, new.global_step) == (3, 6)
    assert torch.equal(flat_weights(moved.GPT.load_from_checkpoint("new.ckpt")), new.weights[-1])


def test_the_reductions_give_the_lone_token_the_weights_of_the_table():
    class Table(TokenLossMixin, L.LightningModule):
        def forward(self, input_ids):
            return logits

    text = (ROOT / "docs/reductions.md").read_text("utf-8").partition("## An example")[2]
    names, _, weights = (re.findall(r"[\w/]+", row) for row in re.findall(r"^\|.*", text, re.MULTILINE)[:3])
    labels = torch.where(torch.arange(10) < torch.tensor([[1], [3], [6], [10]]), 0, -100)
    batch = {"input_ids": labels.clamp(min=0), "labels": labels, "group_id": torch.tensor([0, 0, 1, 1])}
    assert len(names) == 6
    for name, weight in zip(names, weights, strict=True):
        logits = torch.zeros(4, 10, 2, requires_grad=True)
        module = Table(shift=False, reduction=name, fixed_length=16 if name == "fixed_length" else None)
        module.training_step(batch).backward()
        assert 2 * logits.grad[0, 0, 1].item() == pytest.approx(float(Fraction(weight)))


def fused_token_mean(lm):
    return token_mean(lambda ids: lm.head(lm.body(ids)))


@runs("output-layer#the-fused-output-layer")
def test_the_fused_output_layer_gives_the_update_of_full_logits(block):
    assert_one_window_follows(fused_token_mean, block.run().LM, in_pairs())


@runs("output-layer#another-kernel")
def test_another_kernel_gives_the_update_of_full_logits(block):
    earlier = vars(PYTHON["output-layer#the-fused-output-layer"].run())
    assert_one_window_follows(fused_token_mean, lambda: block.run(**earlier).module, in_pairs())


@runs("own-loss#a-model-that-returns-a-mean")
def test_a_mean_becomes_that_of_one_batch(block):
    from transformers import T5Config, T5ForConditionalGeneration

    class Translator(NormalizedLossMixin, L.LightningModule):
        def __init__(self):
            super().__init__()
            sizes = {"vocab_size": 60, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
            self.t5 = T5ForConditionalGeneration(T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0))

    translator = block.as_methods_of(Translator, **vars(PYTHON["own-loss#your-own-loss"].definitions()))
    assert_one_window_follows(lambda module: module.t5(**collate_padded(ROWS)).loss, translator, in_pairs())


@runs("own-loss#preparing-a-window")
def test_rewards_are_centred_over_the_window_without_its_fillers(block):
    class Bigram(TokenLossMixin, L.LightningModule):
        def __init__(self):
            super().__init__(shift=True, reduction="sequence_mean")
            self.net = nn.Embedding(60, 60)

        def forward(self, input_ids):
            return self.net(input_ids)

    def objective(module):
        return sum(token_mean(module, [row]) * a for row, a in zip(ROWS, rewards - rewards.mean(), strict=True)) / 6

    rewards = torch.tensor([1.0, 0.0, 5.0, 2.0, 0.0, 9.0])
    batches = [batch | {"reward": pair} for batch, pair in zip(in_pairs()[0], rewards.split(2), strict=True)]
    assert_one_window_follows(objective, block.as_methods_of(Bigram), [batches[:2], batches[2:]], DDP)


@runs("diffusion#the-batch")
def test_a_time_conditioned_network_gets_one_time_a_row(block):
    class Timed(nn.Embedding):
        def forward(self, ids, time, attention_mask):
            seen.extend([] if module.is_filler else [time])  # the probe's passes are fillers
            return super().forward(ids) * time[:, None, None]

    seen, module = [], block.as_methods_of(PYTHON["diffusion#masked-diffusion"].definitions().Denoiser)()
    module.net = Timed(258, 257)
    (outcome,) = run(ONE_DEVICE, lambda trainer, _: trainer.fit(module, loader_of(in_pairs()[0])))
    assert len(outcome.updates) == 3
    assert [time.shape for time in seen] == [(2,)] * 3
    assert all(((time > 0) & (time <= 1)).all() for time in seen)


@runs("likelihood#scoring-text")
def test_the_likelihood_of_short_rows_is_enumerated(block):
    model = PYTHON["diffusion#masked-diffusion"].definitions().Denoiser()
    batch = collate_padded([ROWS[2], ROWS[3]])  # 128 draws try every mask of 3 tokens, but not of 9
    ran = block.run(model=model, **batch)
    torch.testing.assert_close(ran.value[:1], model.log_likelihood(ROWS[2][None], draws="exact").value)
    assert ran.stderr[0] < 1e-6 < 1e-3 < ran.stderr[1]


@runs("model-parallel#tensor-parallelism")
def test_the_tensor_parallel_plan_is_exact(block):
    class Layers(TokenLossMixin, L.LightningModule):
        def __init__(self):
            super().__init__(shift=True)
            self.embedding, self.head = nn.Embedding(60, 8), nn.Linear(8, 60)
            self.blocks = nn.ModuleList([nn.Sequential()])
            for name, layer in {"up": nn.Linear(8, 16), "gelu": nn.GELU(), "down": nn.Linear(16, 8)}.items():
                self.blocks[0].add_module(name, layer)

        def hidden_states(self, batch):
            return self.blocks[0](self.embedding(batch["input_ids"]))

        def output_head(self):
            return self.head

    def objective(module):
        return token_mean(lambda ids: module.head(module.hidden_states({"input_ids": ids})))

    assert_one_window_follows(objective, lambda: block.as_methods_of(Layers)(), in_pairs(), TENSOR)


@runs("model-parallel#sequence-parallelism")
def test_attention_through_the_slices_is_exact(block):
    class Attention(TokenLossMixin, L.LightningModule):
        def __init__(self):
            super().__init__(shift=True)
            self.embedding, self.qkv, self.head, self.heads = nn.Embedding(60, 8), nn.Linear(8, 24), nn.Linear(8, 60), 2

    assert_one_window_follows(token_mean, lambda: block.as_methods_of(Attention)(), in_pairs(), SEQUENCE)


@runs("verify#your-objective-in-pytest")
def test_the_users_test_passes_in_every_layout(block, monkeypatch):
    def on_pooled_ranks(function, size, *_):  # real too, and started already
        return on_ranks(size, lambda _: function())

    monkeypatch.setattr("lit_loss.testing._on_kept_ranks", on_pooled_ranks)
    program = block.run()
    assert len(program.LAYOUTS) == 7
    for layout in program.LAYOUTS:
        program.test_it_is_exact(layout)


@runs("development#the-harness")
def test_the_test_of_a_new_objective_passes_for_the_token_loss(block):
    names = {"on": on, "ENGINES": ENGINES, "assert_exact": assert_exact, "ragged_shards": ragged_shards}
    block.run(MyTask=Tokens, **names).test_it_is_exact(DDP)


@runs("fine-tuning#export-and-ask")
def test_transformers_alone_prompts_the_recipes_export_with_its_tool(block):
    template = yaml.safe_load((ROOT / "configs/tool_calls.yaml").read_text())["data"]["init_args"]["chat_template"]
    module = PretrainedCausalLM(save_decoder("base"))
    AutoTokenizer.from_pretrained("base", model_input_names=["input_ids", "attention_mask"]).save_pretrained("base")
    data = TextDataModule(dataset=["a"], tokenizer_name="base", chat_template=template)
    module.trainer = L.Trainer(accelerator="cpu", logger=False)
    module.trainer.datamodule = data
    module.save_pretrained("tool-model")
    program = block.run()
    assert "minutes" in program.tokenizer.decode(program.prompt.input_ids[0]).partition("user")[0]


def test_a_function_that_is_only_defined_is_noticed(tmp_path):
    block = Block("page#heading", "python", "def used(): ...\nclass A:\n    def unused(self): ...\nused()\nA()\n")
    watched = block.watched(tmp_path / "calls")
    watched.run()
    assert watched.uncalled() == ["unused"]


@pytest.mark.parametrize("block", [name for name in PYTHON if name not in _named], indirect=True)
def test_a_program_runs(block):
    if re.search(r"devices=(?!1\b)", block.code):  # its ranks must not be started from pytest's process
        Path("program.py").write_text(block.source(), "utf-8")
        launch(["program.py"])
    else:
        block.run()
    assert ".fit(" not in block.code or list(Path().glob("lightning_logs/*/checkpoints/*.ckpt"))
