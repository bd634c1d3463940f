"""Exact FSDP2, with tensor and sequence parallelism."""
