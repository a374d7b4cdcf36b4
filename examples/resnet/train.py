"""Trains a ResNet-18 on DATA/CLASS/*.jpg, and reports the share of the time that it waits for data.

It knows nothing of Stoker: DATA is a mount, or any other folder. Each epoch prints one line of JSON.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import numpy
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

Sample = tuple[Tensor, int]


class Jpegs(Dataset[Sample]):
    def __init__(self, root: Path, size: int) -> None:
        self.paths = sorted(path for path in root.glob("*/**/*") if path.suffix.lower() in (".jpg", ".jpeg"))
        classes = [path.relative_to(root).parts[0] for path in self.paths]
        self.numbers = {name: number for number, name in enumerate(dict.fromkeys(classes))}
        self.labels, self.size = [self.numbers[name] for name in classes], size

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Sample:
        """A random square of the picture, mirrored half of the time."""
        zoom, across, down, mirror = torch.rand(4).tolist()
        with Image.open(self.paths[index]) as image:
            side = min(image.size) * (0.6 + 0.4 * zoom)
            left, top = (image.width - side) * across, (image.height - side) * down
            square = image.convert("RGB").resize((self.size, self.size), box=(left, top, left + side, top + side))
        pixels = torch.from_numpy(numpy.array(square)).permute(2, 0, 1)
        return pixels.flip(2) if mirror < 0.5 else pixels, self.labels[index]


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3))
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        return torch.relu(self.body(features) + self.shortcut(features))


def resnet18(classes: int) -> nn.Module:
    widths = [64, 64, 128, 128, 256, 256, 512, 512]
    stem = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes)]
    return nn.Sequential(*stem, *map(Residual, [64, *widths], widths), *head)


def epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, loader: DataLoader[Sample], device: str
) -> dict[str, object]:
    losses, waited = [], 0.0
    started = asked = time.monotonic()
    for pixels, labels in loader:
        waited += time.monotonic() - asked
        loss = nn.functional.cross_entropy(model(pixels.to(device) / 127.5 - 1), labels.to(device))
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.item())  # this waits for a GPU, whose time would otherwise count as waiting for data
        asked = time.monotonic()
    seconds = asked - started
    return {"seconds": round(seconds, 2), "waitingShare": round(waited / seconds, 4), "losses": losses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--epochs", type=int, default=3, help="passes over the data")
    parser.add_argument("--batch", type=int, default=64, help="pictures in a step")
    parser.add_argument("--size", type=int, default=224, help="pixels along a picture's side")
    parser.add_argument("--loaders", type=int, default=4, help="the DataLoader's processes")
    parser.add_argument("--seed", type=int, default=0, help="of the weights, the order and the crops")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="for PyTorch")
    options = parser.parse_args()

    torch.manual_seed(options.seed)
    data = Jpegs(options.data, options.size)
    if len(data) < options.batch:
        sys.exit(f"{options.data} has {len(data)} files like CLASS/NAME.jpg, and a batch takes {options.batch}")
    loader = DataLoader(
        data,
        options.batch,
        shuffle=True,
        num_workers=options.loaders,
        drop_last=True,
        pin_memory=options.device.startswith("cuda"),
        persistent_workers=options.loaders > 0,
    )
    model = resnet18(len(data.numbers)).to(options.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)
    for number in range(1, options.epochs + 1):
        print(json.dumps({"epoch": number} | epoch(model, optimizer, loader, options.device)), flush=True)


if __name__ == "__main__":
    main()
