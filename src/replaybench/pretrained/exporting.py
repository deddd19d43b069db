"""A fine-tuned model as the files that transformers' `from_pretrained` or PEFT opens."""

import copy
import shutil
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from replaybench.errors import ReplayBenchError
from replaybench.pretrained.hub import DESCRIPTIONS, Pretrained
from replaybench.pretrained.loading import config_of, quietly, reference_to, whole_model_of
from replaybench.pretrained.networks import HubBuilder
from replaybench.selection.isolation import norm_layers

_FOR_CHATS = ("chat_template.jinja",)


def export(builder: HubBuilder, model: nn.Module, folder: Path) -> None:
    """`model` is what the builder made. Its new head is left out, since transformers has no place for it."""
    pretrained, tuned = builder.pretrained, model.get_submodule("backbone.model")
    is_causal = builder.kind == "next-token"
    with quietly(pretrained, "save it in transformers' form"):
        _copy_descriptions(pretrained, folder)
        if not builder.lora_rank:
            _save_whole(pretrained, tuned.state_dict(), is_causal, folder)
        elif norm_layers(tuned):  # Their statistics change in training, and an adapter cannot hold those.
            _save_whole(pretrained, _merged(tuned), is_causal, folder)
        else:
            _save_adapter(pretrained, tuned, is_causal, folder)


def _copy_descriptions(pretrained: Pretrained, folder: Path) -> None:
    """The files of the tokenizer, the image processor and the pooling."""
    source = pretrained.folder()
    for path in {path for pattern in DESCRIPTIONS + _FOR_CHATS for path in source.glob(pattern)}:
        if path != source / "config.json":
            (target := folder / path.relative_to(source)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)


def _save_whole(pretrained: Pretrained, weights: dict[str, Tensor], is_causal: bool, folder: Path) -> None:
    """Training drops what it does not use, such as a decoder or CLIP's text tower. That comes from the original."""
    whole, made_up = whole_model_of(pretrained, "AutoModelForCausalLM" if is_causal else "AutoModel")
    trained = whole.get_encoder() if whole.config.is_encoder_decoder else whole
    if added := trained.load_state_dict(weights, strict=False).unexpected_keys:
        raise ReplayBenchError(f"{pretrained.name}: has no place for {added[0]}, which was added in training")
    kept = {name: weight for name, weight in whole.state_dict().items() if name not in made_up}
    whole.save_pretrained(folder, state_dict=kept)


def _merged(tuned: nn.Module) -> dict[str, Tensor]:
    from peft.tuners.lora import LoraLayer

    merged = copy.deepcopy(tuned)
    for name, layer in list(merged.named_modules()):
        if isinstance(layer, LoraLayer):
            layer.merge()
            merged.set_submodule(name, layer.get_base_layer())
    return merged.state_dict()


def _save_adapter(pretrained: Pretrained, tuned: Any, is_causal: bool, folder: Path) -> None:
    from peft import get_peft_model_state_dict
    from peft.tuners.lora import LoraLayer
    from safetensors.torch import save_file

    within = "encoder." if config_of(pretrained).is_encoder_decoder else ""
    config, base = copy.copy(tuned.peft_config["default"]), reference_to(pretrained)
    config.target_modules = [within + name for name, layer in tuned.named_modules() if isinstance(layer, LoraLayer)]
    config.base_model_name_or_path, config.revision = base.name, None if base.is_folder else base.revision
    config.task_type, config.inference_mode = "CAUSAL_LM" if is_causal else None, True
    config.save_pretrained(str(folder))
    weights = get_peft_model_state_dict(tuned, save_embedding_layers=False)
    renamed = {f"base_model.model.{within}{name}": weight.cpu().contiguous() for name, weight in weights.items()}
    save_file(renamed, folder / "adapter_model.safetensors", metadata={"format": "pt"})
