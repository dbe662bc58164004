import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Meter:
    def __init__(self):
        self.total = 0

    def update(self, value):
        self.total += value  # blamed


def main():
    net = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 3, 3)).to("cuda")
    sgd = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    loader, meter = DataLoader(TensorDataset(torch.zeros(320, 3, 96, 96)), batch_size=32), Meter()
    for _ in range(15):
        for (images,) in loader:
            images = images.cuda()
            sgd.zero_grad()
            net(images).mean().backward()
            sgd.step()
            meter.update(net(images).abs().mean())


main()
