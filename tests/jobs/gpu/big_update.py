import torch


def train(model, optimizer):
    for _ in range(3):
        model(torch.zeros(4, 8192, device="cuda")).sum().backward()
        optimizer.step()  # blamed
        optimizer.zero_grad()


model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192, device="cuda") for _ in range(2)))
train(model, torch.optim.AdamW(model.parameters()))
