import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(1024, 1024) for _ in range(24))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x


def score(net):
    net.eval()
    error = net(torch.zeros(32768, 1024, device="cuda")).mean().item()  # blamed
    net.train()
    return error


net = Net().cuda()
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(1, 21):
    net(torch.zeros(512, 1024, device="cuda")).mean().backward()
    optimizer.step()
    if step % 10 == 0:
        score(net)
