"""Reading a DataModule back."""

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
