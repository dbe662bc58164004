import torch

model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192) for _ in range(10)))
model.to("cuda")  # blamed
optimizer = torch.optim.SGD(model.parameters())
model(torch.zeros(1, 8192, device="cuda")).sum().backward()
optimizer.step()
