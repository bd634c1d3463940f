"""The token cache: each source is tokenized once, into files that every rank maps into memory."""

from lit_loss.data.cache.building import default_cache_dir, remembered_date, tokenized
from lit_loss.data.cache.reading import TokenCache

__all__ = ["TokenCache", "default_cache_dir", "remembered_date", "tokenized"]
