"""Models written the way PANNs writes them: pooling chosen by arguments, and functional ReLU and dropout."""

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)

    def forward(self, x, pool_size=(2, 2), pool_type="avg"):
        x = F.relu_(self.bn1(self.conv1(x)))
        x = F.relu_(self.bn2(self.conv2(x)))
        if pool_type == "max":
            return F.max_pool2d(x, kernel_size=pool_size)
        if pool_type == "avg":
            return F.avg_pool2d(x, kernel_size=pool_size)
        if pool_type == "avg+max":
            return F.avg_pool2d(x, kernel_size=pool_size) + F.max_pool2d(x, kernel_size=pool_size)
        raise ValueError(f"no such pooling: {pool_type}")


class Tagger(nn.Module):
    def __init__(self, widths, mels, classes=10):
        super().__init__()
        self.bn0 = nn.BatchNorm2d(mels)
        self.blocks = nn.ModuleList(map(Block, (1, *widths), widths))
        self.fc = nn.Linear(widths[-1], classes)

    def forward(self, x):
        x = self.bn0(x.transpose(1, 3)).transpose(1, 3)
        for block in self.blocks:
            x = F.dropout(block(x, pool_size=(2, 2), pool_type="avg"), p=0.2, training=self.training)
        x = torch.mean(x, dim=3)
        (peak, _) = torch.max(x, dim=2)
        return self.fc(peak + torch.mean(x, dim=2))
