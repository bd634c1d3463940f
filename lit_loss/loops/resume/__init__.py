"""The position of the data: noting it after each update, storing it in a checkpoint, and taking it up again."""
