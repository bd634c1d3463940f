"""What the pretrained modules do with a Hugging Face model, from loading it to exporting it."""
