"""One rank's run in ``benchmarks.errors`` under Hugging Face's Trainer."""

import math
import tempfile

import transformers
from transformers.distributed import DistributedConfig
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from benchmarks.errors_task import MICROBATCH, ZERO_BUCKETS, Record, collate, dataset_of, engine_of, network


class NoteWeights(transformers.TrainerCallback):
    def __init__(self, record):
        self.record = record

    def on_step_end(self, args, state, control, model, **_):
        self.record.note_weights(model)

    on_train_begin = on_step_end


def zero_config(stage):
    import deepspeed

    # As in lit_loss's strategy: otherwise DeepSpeed first compiles a shared-memory collective, for over a minute.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    automatic = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"
    return dict.fromkeys(automatic, "auto") | {"zero_optimization": ZERO_BUCKETS | {"stage": stage}}


def sharded(net, ranks):
    """FSDP2 as transformers applies it while loading. Accelerate's, ``fsdp=True``, leaves CPU ranks on DDP."""
    transformers.logging.disable_progress_bar()
    source = {"config": net.config, "state_dict": net.state_dict()}
    return type(net).from_pretrained(None, **source, distributed_config=DistributedConfig(fsdp_size=ranks))


def run_trainer(layout, training, validation, learning_rate):
    unset_hf_deepspeed_config()  # that of an earlier run on these ranks
    with tempfile.TemporaryDirectory() as folder:
        net, record = network(), Record()
        if layout.is_fsdp:
            net = sharded(net, layout.ranks)
        record.watch(net)
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=MICROBATCH,
            per_device_eval_batch_size=MICROBATCH,
            gradient_accumulation_steps=layout.accumulation,
            num_train_epochs=1,
            optim="sgd",
            learning_rate=learning_rate,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            ddp_find_unused_parameters=False,  # as its warning advises
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
            deepspeed=None if layout.stage is None else zero_config(layout.stage),
        )
        datasets = dataset_of(training), dataset_of(validation)
        trainer = transformers.Trainer(net, arguments, collate, *datasets, callbacks=[NoteWeights(record)])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        record.engine = engine_of(trainer.model_wrapped)
        record.perplexity = math.exp(trainer.evaluate()["eval_loss"])
    return record
