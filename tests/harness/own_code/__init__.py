"""Folders of denoisers with their own code. The code is ours, and has the traits of the published files."""

import json
import shutil
from pathlib import Path

from tests.harness.pretrained import WORDS

MASK = WORDS.index("[MASK]")
_CLASSES = {
    "llada": ("LLaDAConfig", "LikeLLaDA", ["AutoModel", "AutoModelForCausalLM"]),
    "Dream": ("DreamConfig", "LikeDream", ["AutoModel"]),
    "unknown": ("Config", "Denoiser", ["AutoModel"]),
}


def save_code(folder, kind, **settings):
    """All files but the weights. Like LLaDA's, the tokenizer has a ``cls_token`` that it never adds, and no mask."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder, (config, model, auto_classes) = Path(folder), _CLASSES[kind]
    folder.mkdir(parents=True)
    for name in ("layers.py", "modeling.py"):
        shutil.copy(Path(__file__).with_name(name), folder)
    tokenizer = Tokenizer(models.WordPiece({word: i for i, word in enumerate(WORDS)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    classes = {"AutoConfig": f"modeling.{config}"} | dict.fromkeys(auto_classes, f"modeling.{model}")
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "vocab_size": 64, "max_sequence_length": 16}
    own = {"model_type": kind, "auto_map": classes, "mask_token_id": MASK, "transformers_version": "4.46.3"}
    markers = {"bos_token": "[PAD]", "cls_token": "[CLS]", "eos_token": "[SEP]"}
    files = {
        "config": own | sizes | {"embedding_size": 64, "tie_word_embeddings": False, "dtype": "bfloat16"} | settings,
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast"} | markers,
        "generation_config": {"eos_token_id": WORDS.index("[SEP]")},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder
