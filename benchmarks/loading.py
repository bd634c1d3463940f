"""Each rank's peak memory while a pretrained model is loaded or resumed: ``python -m benchmarks.loading``.

The model is a random Llama, stored in bfloat16 and loaded in float32. A rank first runs each case with a tiny model,
which makes it a bare process with everything imported. The peak is Linux's high-water mark of resident memory above
that, mapped files included, from before the module is built.

Loading ends when each rank has its shards, and the optimizer is about to be built. Its limit is 1.5 times the rank's
share of the weights, plus the largest tensor. The other columns go on until the first batch. Where all weights are
trained, their share includes what the engine keeps for each: Adam's two moments and, under ZeRO-3, a master copy and a
gradient.
"""

import argparse
import ctypes
import gc
import json
import logging
import os
import re
import socket
import tempfile
import warnings
from pathlib import Path

import lightning as L
import torch
import transformers

from lit_loss import ExactDeepSpeedStrategy, ExactModelParallelStrategy
from lit_loss.data import collate_padded
from lit_loss.models import PretrainedCausalLM
from lit_loss.parallel.placement import is_sharded

LORA = {"r": 4, "target_modules": ["q_proj", "v_proj"]}
BUCKET = 500_000  # DeepSpeed allocates its buckets whatever the model, and its defaults are larger than these models
ENGINES = {
    "FSDP2": ExactModelParallelStrategy,
    "FSDP2, one file": lambda: ExactModelParallelStrategy(save_distributed_checkpoint=False),
    "ZeRO-3": lambda: ExactDeepSpeedStrategy(stage=3, reduce_bucket_size=BUCKET, sub_group_size=20 * BUCKET),
}
TRAINED_COPIES = {"FSDP2": 3, "FSDP2, one file": 3, "ZeRO-3": 5}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
MB = 1e6


def save_model(folder, width, layers):
    """Returns the bytes of all the weights and of the largest, in float32."""
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=16 * width, num_attention_heads=2, **sizes)
    net = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    net.save_pretrained(folder)
    return 4 * net.num_parameters(), 4 * max(parameter.numel() for parameter in net.parameters())


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


class Peak(L.Callback):
    def __init__(self):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or memory that an earlier case has freed would hide this one's
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        self.bare, self.bytes = resident("VmRSS"), {}

    def note(self, moment):
        self.bytes[moment] = resident("VmHWM") - self.bare

    def on_train_start(self, trainer, module):
        self.note("first batch")


class Module(PretrainedCausalLM):
    def configure_optimizers(self):
        if not is_sharded(self):
            raise RuntimeError("The engine builds its optimizer before it shards, so loading has not ended yet.")
        self.peak.note("loaded")
        return super().configure_optimizers()


def fit(engine, ranks, model, lora, *, resumes):
    """The peaks of a run that saves after one update, or of one that resumes from that."""
    peak, path = Peak(), Path(f"{model}-{engine}-{ranks}-{bool(lora)}.ckpt")
    module = Module(model, lora=lora)
    module.peak = peak
    options = {"devices": ranks, "strategy": ENGINES[engine](), "callbacks": [peak], "max_epochs": 1 + resumes}
    trainer = L.Trainer(accelerator="cpu", use_distributed_sampler=False, **options, **QUIET)
    loader = torch.utils.data.DataLoader([[1, 2, 3]], collate_fn=collate_padded)
    trainer.fit(module, loader, ckpt_path=path if resumes else None)
    if not resumes:
        trainer.save_checkpoint(path)
    if engine == "ZeRO-3":
        trainer.strategy.model.destroy()
    return peak.bytes


def on_rank(rank, ranks, port, engine, lora, resumes, folder, model):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), DS_ACCELERATOR="cpu", WORLD_SIZE=str(ranks))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME=socket.if_indextoname(1))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # DeepSpeed logs there
    L.pytorch.utilities.rank_zero_only.rank = rank
    peaks = [fit(engine, ranks, folder / name, lora, resumes=resumes) for name in ("tiny", model)]
    (folder / f"{rank}.json").write_text(json.dumps(peaks[-1]))


def peaks_of(ranks, engine, lora, resumes, folder, model):
    """In new processes, since memory that a run has freed is not all given back."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    arguments = ranks, port, engine, lora, resumes, folder, model
    torch.multiprocessing.start_processes(on_rank, arguments, ranks, start_method="fork")
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--layers", type=int, nargs="+", default=[12, 36], help="one model for each")
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    columns = ["Weights, MB", "Ranks", "Engine", "Each rank's peak in loading, MB", "Limit, MB"]
    columns += ["LoRA", "LoRA, resumed", "All trained", "All trained, resumed"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    for layers in options.layers:
        for ranks in options.ranks:
            for engine in options.engines:
                with tempfile.TemporaryDirectory() as folder:
                    report(Path(folder), options.width, layers, ranks, engine)


def report(folder, width, layers, ranks, engine):
    save_model(folder / "tiny", 8, 2)
    total, largest = save_model(folder / "model", width, layers)
    loading, ratios = [0] * ranks, []
    for lora in (LORA, None):
        for resumes in (False, True):
            peaks = peaks_of(ranks, engine, lora, resumes, folder, "model")
            if not resumes:
                loading = [max(most, peak["loaded"]) for most, peak in zip(loading, peaks, strict=True)]
            copies = 1 if lora else TRAINED_COPIES[engine] - 2 * (not resumes)  # the moments come with the first update
            ratios.append(max(peak["first batch"] for peak in peaks) / (1.5 * copies * total / ranks + largest))
    cells = [f"{total / MB:.0f}", str(ranks), engine, ", ".join(f"{peak / MB:.0f}" for peak in loading)]
    cells += [f"{(1.5 * total / ranks + largest) / MB:.0f}", *(f"{ratio:.2f}" for ratio in ratios)]
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
