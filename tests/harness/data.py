"""Reading a DataModule back."""

import warnings

from lit_loss.data import TextDataModule


def rows_in(loader):
    """Each padded row's ids, and those of them that are scored."""
    return [
        (ids[kept != 0].tolist(), labels[labels != -100].tolist())
        for batch in loader
        for ids, labels, kept in zip(batch["input_ids"], batch["labels"], batch["attention_mask"], strict=True)
    ]


def documents_of(path=None, *, dataset=None, **options):
    """The rows of a source, in order."""
    data = TextDataModule(dataset=["a"], val_path=path, val_dataset=dataset, test_fraction=0, **options)
    data.setup("validate")
    return rows_in(data.val_dataloader())


def rows_of_batch(batch):
    """Each as a tuple of its ids and its labels. A placeholder has none."""
    if "position_ids" in batch:
        starts = (batch["position_ids"][0] == 0).nonzero().flatten().tolist()[1:]
        rows = zip(*(batch[key][0].tensor_split(starts) for key in ("input_ids", "labels")), strict=True)
    else:
        parts = zip(batch["input_ids"], batch["labels"], batch["attention_mask"].bool(), strict=True)
        rows = [(ids[kept], labels[kept]) for ids, labels, kept in parts]
    return [(tuple(ids.tolist()), tuple(labels.tolist())) for ids, labels in rows if len(ids) > 1]


def texts_in(loaders):
    """In the order of an epoch."""
    texts = []
    for loader in loaders if isinstance(loaders, list) else [loaders]:
        for batch in loader:
            for row in batch["input_ids"].tolist():
                texts += bytes(32 if token in (0, 256) else token for token in row).decode().split()
    return texts


def split(**options):
    data = TextDataModule(**options)
    with warnings.catch_warnings(action="ignore"):
        data.setup("fit")
        return [texts_in(loaders()) for loaders in (data.train_dataloader, data.val_dataloader, data.test_dataloader)]
