"""Tiny models and local tasks for evaluation."""

import json
from pathlib import Path

import lightning as L
import torch
import yaml

from lit_loss import MaskedDiffusionMixin
from lit_loss.models import CausalLM, DiffusionLM
from tests.harness.chats import save_tokenizer

END = 256  # of bytes
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content | trim }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}a:\n{% endif %}"
)
QUESTIONS = [
    {"question": f"{a}+{b}=", "choices": [str(a + b), str(a * b + 10), "the other", "b"], "answer": (a + b) % 4}
    for a, b in [(1, 2), (3, 14), (5, 5), (200, 7), (0, 1), (9, 30)]
]


def small(kind=DiffusionLM, **options):
    """In float64, with weights that are large enough for each token to matter."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = kind(width=8, layers=1, heads=2, **options).double()
        torch.nn.init.normal_(module.net.head.weight)
    return module


def small_causal(**options):
    return small(CausalLM, **options)


class Parrot(MaskedDiffusionMixin, L.LightningModule):
    """A user's own denoiser of bytes, which knows one text by position, is surer of later ones, and takes no mask."""

    def __init__(self, text, **options):
        super().__init__(mask_token_id=257, vocab_size=257, **options)
        self.known, self.passes = torch.tensor([END, *text.encode(), *[END] * 64]), 0
        self.scale = torch.nn.Parameter(torch.tensor(9.0))

    def forward(self, input_ids):
        self.passes += not self.is_filler
        known = self.known[: input_ids.shape[1]]
        logits = torch.nn.functional.one_hot(known, 257) * (self.scale + 0.3 * torch.arange(len(known))[:, None])
        return logits + 1e-3 * input_ids.float().mean(1)[:, None, None] * torch.arange(257).cos()


def save_llama(folder, *, adds_start, **settings):
    """A random Llama whose tokenizer has merges, one of them with a leading space."""
    import transformers
    from tokenizers import processors

    save_tokenizer(folder, TEMPLATE, merges=[("t", "h"), ("th", "e"), ("Ġ", "the")])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if adds_start:
        start = [("<|start|>", tokenizer.bos_token_id)]
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<|start|> $A", None, start)
        tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"vocab_size": len(tokenizer), "bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.LlamaConfig(**sizes, **ids, **{"max_position_embeddings": 128} | settings)
    config.initializer_range = 0.5
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def request(kind, *arguments, task="t", doc_id=None):
    from lm_eval.api.instance import Instance

    return Instance(kind, {}, arguments, 0, (task, doc_id, 1))


def likelihoods(model, pairs):
    return model.loglikelihood([request("loglikelihood", *pair) for pair in pairs])


def rolling(model, texts):
    return model.loglikelihood_rolling([request("loglikelihood_rolling", text) for text in texts])


def answers(model, prompts, **arguments):
    return model.generate_until([request("generate_until", prompt, dict(arguments)) for prompt in prompts])


def save_task(folder, name="sums", kind="multiple_choice", **config):
    """A task's YAML file, with its documents beside it."""
    documents, path = Path(folder, "questions.jsonl"), Path(folder, f"{name}.yaml")
    documents.write_text("".join(json.dumps(question) + "\n" for question in QUESTIONS))
    metrics, own = {
        "multiple_choice": (["acc", "acc_norm"], {"doc_to_choice": "choices", "doc_to_target": "answer"}),
        "loglikelihood_rolling": (["bits_per_byte"], {"doc_to_text": "", "doc_to_target": "question"}),
        "generate_until": (["exact_match"], {"doc_to_target": "{{choices[0]}}"}),
    }[kind]
    files = {"data_files": dict.fromkeys(["train", "test"], str(documents)), "cache_dir": str(Path(folder, "cache"))}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    task |= {"training_split": "train", "output_type": kind, "doc_to_text": "question", **own}
    path.write_text(yaml.safe_dump(task | {"metric_list": [{"metric": metric} for metric in metrics]} | config))
    return str(path)


def keep_harness_local(patch):
    """The harness would take seconds to list the packages."""
    patch.setattr("torch.utils.collect_env.get_pretty_env_info", lambda: "")
