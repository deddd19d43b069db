"""The table of model families."""

from replaybench.errors import unknown_name
from replaybench.models.classifiers import MLP, NormedMLP, ResNet18
from replaybench.models.family import Family, WithChoiceOfHead, WithFastLayout
from replaybench.pretrained.networks import PREFIX, FromHub
from replaybench.raven.families import FAMILIES as FOR_PUZZLES

MODELS: dict[str, Family] = {
    "mlp": WithChoiceOfHead(
        "two hidden layers of 400, or of mlp_width", MLP, ("images", "features"), width="mlp_width", init="mlp_init"
    ),
    "mlp-bn": WithChoiceOfHead("the same with batch norm", NormedMLP, ("images", "features"), width="mlp_width"),
    "resnet18": WithFastLayout(
        "a ResNet-18 with widths from 20 to 160, or from resnet_width", ResNet18, ("images",), width="resnet_width"
    ),
    **FOR_PUZZLES,
    f"{PREFIX}NAME": FromHub(),
    "my_file.py:build": Family(),
}


def family_of(name: str, is_users: bool) -> Family:
    listed = f"{PREFIX}NAME" if name.startswith(PREFIX) else "my_file.py:build" if is_users else name
    if listed not in MODELS:
        raise unknown_name("model", name, MODELS)
    return MODELS[listed]
