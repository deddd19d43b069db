"""The networks of the image benchmarks."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


class MLP(nn.Module):
    treats_samples_alike = True

    def __init__(self, input_shape: tuple[int, ...], n_classes: int, width: int = 400, init: str = "torch") -> None:
        super().__init__()
        self.first = nn.Linear(math.prod(input_shape), width)
        self.second = nn.Linear(width, width)
        self.head = nn.Linear(width, n_classes)
        if init == "xavier":
            for layer in (self.first, self.second, self.head):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def replay_features(self, x: Tensor) -> Tensor:
        return self.second(self.first(x.flatten(1)).relu_()).relu_()

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.replay_features(x))


class NormedMLP(nn.Module):
    """The MLP of GDumb's paper, with batch norm before each ReLU."""

    def __init__(self, input_shape: tuple[int, ...], n_classes: int, width: int = 400) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Linear(math.prod(input_shape), width, bias=False), nn.BatchNorm1d(width))
        self.second = nn.Sequential(nn.Linear(width, width, bias=False), nn.BatchNorm1d(width))
        self.head = nn.Linear(width, n_classes)

    def replay_features(self, x: Tensor) -> Tensor:
        return self.second(self.first(x.flatten(1)).relu()).relu()

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.replay_features(x))


class ConvNorm(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)
        self.folds = False

    def forward(self, x: Tensor) -> Tensor:
        conv, norm = self.conv, self.norm
        if not self.folds or norm.training or norm.running_var is None or norm.running_mean is None:
            return norm(conv(x))
        # Stored statistics are a fixed scale and shift, cheaper to apply to the weights than to the feature maps.
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        weight, bias = conv.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale
        return functional.conv2d(x, weight, bias, conv.stride, conv.padding)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = ConvNorm(inputs, outputs, 3, stride)
        self.second = ConvNorm(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else ConvNorm(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


def _stage(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(Block(inputs, outputs, stride), Block(outputs, outputs, 1))


class ResNet18(nn.Module):
    """ResNet-18 with a 3x3 stem and no max-pool. Each stage doubles the `width` of the first."""

    def __init__(self, input_shape: tuple[int, ...], n_classes: int, width: int = 20) -> None:
        super().__init__()
        self.stem = ConvNorm(input_shape[0], width, 3, 1)
        self.layer1 = _stage(width, width, 1)
        self.layer2 = _stage(width, 2 * width, 2)
        self.layer3 = _stage(2 * width, 4 * width, 2)
        self.layer4 = _stage(4 * width, 8 * width, 2)
        self.head = nn.Linear(8 * width, n_classes)

    def use_fast_layout(self) -> None:
        for module in self.modules():
            if isinstance(module, ConvNorm):
                module.folds = True
                # On Apple GPUs, batch norm has wrong gradients in this layout (pytorch issue 175189).
                if not (weight := module.conv.weight).is_mps:
                    weight.data = weight.data.contiguous(memory_format=torch.channels_last)

    def replay_features(self, x: Tensor) -> Tensor:
        return self._through_layer3(x).mean((2, 3))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layer4(self._through_layer3(x)).mean((2, 3)))

    def _through_layer3(self, x: Tensor) -> Tensor:
        return self.layer3(self.layer2(self.layer1(self.stem(x).relu_())))


class CosineHead(nn.Linear):
    """Logits are scaled cosines, so a class cannot win by the length of its weights."""

    def __init__(self, inputs: int, outputs: int, scale: float = 10.0) -> None:
        super().__init__(inputs, outputs, bias=False)
        self.scale = scale

    def forward(self, input: Tensor) -> Tensor:
        directions = functional.normalize(input, dim=-1), functional.normalize(self.weight, dim=-1)
        return torch.mul(functional.linear(*directions), self.scale)


class TwoLayerHead(nn.Linear):
    """It is a subclass of Linear, so that the model's features are its input and not its hidden layer."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.hidden = nn.Linear(inputs, inputs)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(self.hidden(input).relu_())
