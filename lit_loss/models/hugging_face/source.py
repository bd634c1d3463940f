"""Where a pretrained model comes from."""

from dataclasses import dataclass
from typing import Any

from lit_loss.data.extras import import_extra


@dataclass(frozen=True)
class Source:
    """A Hugging Face name or folder, which holds a model and its tokenizer."""

    name: str

    def config(self) -> Any:
        """A new copy of the model's config, as it was published."""
        return import_extra("transformers").AutoConfig.from_pretrained(self.name)

    def tokenizer(self) -> Any:
        return import_extra("transformers").AutoTokenizer.from_pretrained(self.name)
