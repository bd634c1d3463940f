"""The text that is trained on when no other is given."""


def python_manual() -> list[str]:
    """The distinct paragraphs of Python's language reference, which every installation has."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n"))
    # Some topics repeat others, and a repeat would leak into the validation set.
    return [paragraph for paragraph in dict.fromkeys(paragraphs) if paragraph]
