"""The study of self-replay and its rivals in docs/fine-tuning.md."""
