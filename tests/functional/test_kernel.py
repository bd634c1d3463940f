"""The output layer's kernel without a GPU: in Triton's interpreter, in its compiler, and on meta tensors."""

import json
import math
import sys
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import distillation, output_layer, traffic
from lit_loss.functional import kernel_check, kernel_op, linear_cross_entropy, linear_kl_divergence
from tests.harness import kernel_cases
from tests.harness.command import rows_of_table
from tests.harness.devices import needs
from tests.harness.exactness import FLOAT32, relative_error
from tests.harness.heads import random_case, reference_total
from tests.harness.kernel_cases import Launches
from tests.harness.launch import ROOT, launch


@needs("triton")
def test_in_the_interpreter_the_kernel_gives_what_the_plain_path_gives(monkeypatch, tmp_path):
    """One test for all cases, so that its two ranks start once however the workers share the tests."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    files = [tmp_path / f"{rank}.json" for rank in range(2)]
    launch(["-m", kernel_cases.__name__, *files])
    outcomes = [outcome for file in files for outcome in json.loads(file.read_text()).items()]
    assert {name for name, _ in outcomes} == {*kernel_cases.MIXES, *kernel_cases.SPECIAL, *kernel_cases.SHARDED}
    failures = [f"{name}: {failure}" for name, failure in outcomes if failure]
    assert not failures, "\n".join(failures)


@needs("triton")
@pytest.mark.parametrize("capability", [80, 90])
def test_it_compiles_with_wide_loads_and_once_for_any_shape(capability, monkeypatch, tmp_path):
    from tests.harness.kernel_compiler import compiling_for, score

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    everything = {"softcap": 30.0, "label_smoothing": 0.1, "kl": {"reverse": True, "ids": torch.zeros(1).long()}}
    with compiling_for(capability) as compiled:
        score(torch.bfloat16)
        score(torch.bfloat16, rows=1, width=50_257, offset=1, vocab_size=1, without=0, z_loss=1)
        score(torch.bfloat16, rows=16, width=4096, offset=3, without=16)
        score(torch.float16, **everything)
        score(torch.float32, kl={}, shard=kernel_check._OnlyShard(100, 0, 100))
    assert len({kernel.hash for kernel in compiled[:3]}) == 1
    for kernel in compiled:
        assert kernel.asm["cubin"]
        assert f".target sm_{capability}" in kernel.asm["ptx"]
        assert "ld.global.v4" in kernel.asm["ptx"]
        assert "f64" not in kernel.asm["ptx"]
    assert "!tt.ptr<bf16>, i64" in compiled[0].asm["ttir"], "A row's offset must not overflow at 2³¹ logits."


@pytest.fixture
def _no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "lit_loss.functional.triton_kernel", raising=False)
    monkeypatch.setattr(kernel_check, "_verdicts", {})


@pytest.mark.usefixtures("_no_triton")
def test_without_triton_it_warns_once_and_falls_back(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # so that the CPU asks for the kernel, as CUDA does
    hidden, weight, _, targets, _ = random_case(0, dtype=torch.float32)
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="ModuleNotFoundError.*triton.*falls back") as caught:
        totals = [linear_cross_entropy(hidden, weight, targets) for _ in range(2)]
    assert len(caught) == 1
    assert torch.equal(state, torch.get_rng_state())
    (expected,) = torch.autograd.grad(reference_total(hidden, weight, targets), weight)
    assert all(relative_error(torch.autograd.grad(total, weight)[0], expected) <= FLOAT32 for total in totals)


def on_meta(*shapes):
    return [torch.empty(shape, device="meta", dtype=torch.bfloat16).requires_grad_() for shape in shapes]


@pytest.mark.usefixtures("_no_triton")
def test_meta_tensors_launch_once_a_chunk_without_triton():
    hidden, weight = on_meta((10, 2), (50, 2))
    with Launches() as launches:
        total = linear_cross_entropy(hidden, weight, torch.arange(10), chunk_size=4)
        (total + linear_kl_divergence(hidden, weight, hidden, weight, chunk_size=5)).backward()
    assert launches.count == 3 + 2


class WithoutWiderProducts(Launches):
    """What torch does for bfloat16 on a card before sm_80."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm) and torch.float32 in args[2:]:
            raise RuntimeError("gemm input type at::BFloat16 and output type float is only supported for ...")
        return super().__torch_dispatch__(op, types, args, kwargs)


def test_a_device_whose_products_cannot_write_float32_keeps_the_kernel():
    hidden, weight = on_meta((10, 2), (50, 2))
    with WithoutWiderProducts() as launches:
        linear_cross_entropy(hidden, weight, torch.arange(10), chunk_size=4).backward()
    assert launches.count == 3


def test_shards_send_no_nan_for_an_absent_teacher():
    statistics = torch.tensor([[1.0, -math.inf, 2.0, 0.0, 0.0, 0.0, 0.5, 0.0]])
    options = kernel_op.KernelOptions(0, 4, -1, 4, None, None, 0.0)
    assert torch.equal(kernel_op._over_shards(statistics, options, kernel_check._OnlyShard()), statistics)


def test_torchs_flop_counter_can_watch_the_layer():
    hidden, weight = on_meta((10, 2), (50, 2))
    with FlopCounterMode(display=False) as counter:
        linear_cross_entropy(hidden, weight, torch.arange(10), chunk_size=4).backward()
    assert counter.get_total_flops() >= 2 * 2 * 10 * weight.numel()  # both gradients; it does not count `addmm_`
    with FlopCounterMode(display=False), pytest.raises(TypeError, match="out_shape"):  # or the workaround can go
        torch.addmm(hidden.new_empty(10, 50).float(), hidden.detach(), weight.detach().T, out_dtype=torch.float32)


def test_a_compiled_function_calls_the_kernel_between_its_graphs():
    hidden, weight = on_meta((10, 2), (50, 2))
    loss = partial(linear_kl_divergence, teacher_hidden=hidden, teacher_weight=weight)
    with torch.profiler.profile() as profile:
        torch.compile(lambda: 2 * loss(hidden.tanh(), weight), backend="aot_eager")().backward()
    assert "lit_loss::score_rows_" in {event.name for event in profile.events()}
    assert weight.grad.shape == weight.shape


@pytest.mark.parametrize("shape", traffic.SHAPES, ids=str)
def test_the_layer_moves_at_most_16_bytes_a_logit(shape):
    """The KL needs 10, and casting a float32 weight 6 for each element. Where these alone reach 16, it adds little."""
    positions, width, _ = shape
    cast_weights = {"the student's float32": 1, "both models' float32": 2}
    for case, (_, _, has_kernel) in traffic.CASES.items():
        needed = 10 + 6 * width / positions * sum(count for words, count in cast_weights.items() if words in case)
        if has_kernel:
            assert 6 <= traffic.bytes_per_logit(case, shape)[0] <= (16 if needed < 16 else needed + 1.5), case


def test_the_traffic_of_simple_operators_is_what_they_read_and_write():
    half, wide = torch.empty(10, 10, device="meta", dtype=torch.bfloat16), torch.empty(10, 10, device="meta")
    with traffic.Traffic() as counted:
        wide.copy_(half.T).exp_().sum(1)
        wide.addmm_(wide, wide)
        wide.addmm_(wide[:, :1], wide[:1])  # as a bias is added
    assert (counted.outside, counted.accumulated) == (600 + 800 + 440 + 880, 800)


def test_the_traffic_benchmark_prints_each_case(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["traffic"])
    monkeypatch.setattr(traffic, "SHAPES", [(64, 64, 4096)])
    traffic.main()
    assert [row["Bytes a logit"] for row in rows_of_table(capsys.readouterr().out)] == list(traffic.CASES)


@pytest.mark.parametrize("benchmark", [output_layer, distillation])
def test_the_benchmarks_for_a_gpu_can_be_rehearsed(benchmark, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--shapes=8x4x64", "--compiler=eager", "--rounds=6", f"--baseline={ROOT}"])
    benchmark.main()
    ways = [row["Way"] for row in rows_of_table(capsys.readouterr().out)]
    assert {"lit_loss", "compiled plain PyTorch", "the baseline"} <= set(ways)
    assert sys.modules["lit_loss.functional"].linear_cross_entropy is linear_cross_entropy
