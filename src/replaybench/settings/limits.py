"""The largest values of settings, far above real use. They are checked before torch is loaded."""

from collections.abc import Mapping
from typing import Any

from replaybench.data.limits import MAX_GENERATED_PER_CONFIGURATION
from replaybench.errors import ReplayBenchError

# Within int64 and float32. A count without a limit of its own, such as `memory`, only caps what the data holds.
_ANY_NUMBER = {int: 10**18, float: 1e30}
_LARGEST = {
    "seed": 2**128,  # As much as NumPy's own entropy.
    "threads": 1024,
    **dict.fromkeys(("lora_rank", "generator_batch"), 4096),
    "mlp_width": 16_384,
    "resnet_width": 256,
    **dict.fromkeys(("tasks", "vae_latent", "gan_latent"), 10_000),
    **dict.fromkeys(("updates", "epochs", "base_epochs"), 100_000),
    **dict.fromkeys(("max_tokens", "generator_steps", "air_steps", "steps_per_task"), 1_000_000),
}
_MOST_REPLAYED = 100_000
_SMALLEST_AVERAGE = 1e-12


def refuse_absurd(settings: Mapping[str, Any]) -> None:
    """For settings in their proper types. It needs neither data nor torch, so it can come before either is loaded."""
    limits = dict(_LARGEST)
    # A generator makes as many samples as are asked for, and a balanced draw repeats them.
    if "generative" in (settings.get("method"), settings.get("preset")):
        limits |= {"replay_batch": _MOST_REPLAYED, "candidates": 10 * _MOST_REPLAYED}
    if ":balanced" in settings.get("select", ""):
        limits["replay_batch"] = _MOST_REPLAYED
    if settings.get("data") == "raven-generated":
        limits["per_configuration"] = MAX_GENERATED_PER_CONFIGURATION
    if settings.get("patience", "off") != "off":
        del limits["epochs"]
    for name, value in settings.items():
        if type(value) in _ANY_NUMBER and value > (limit := limits.get(name, _ANY_NUMBER[type(value)])):
            raise ReplayBenchError(f"{name} should be at most {limit:,}")
    if 0 < settings.get("average", 0) < _SMALLEST_AVERAGE:
        raise ReplayBenchError(f"average should be 0 or at least {_SMALLEST_AVERAGE}, not {settings['average']}")
