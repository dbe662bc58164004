import torch

with torch.device("cuda"):
    model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192) for _ in range(4)))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        loss = model(torch.zeros(4, 8192)).sum()
        loss.backward()  # blamed
        optimizer.step()
