"""Re-forming a window's padded microbatches by length. Start reading at ``regrouper``."""
