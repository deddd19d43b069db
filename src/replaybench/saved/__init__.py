"""A run's model as files, and `load_model`, which predicts from them on raw inputs."""
