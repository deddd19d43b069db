"""Pretrained models from the Hugging Face Hub or a folder. transformers and peft are imported on use."""
