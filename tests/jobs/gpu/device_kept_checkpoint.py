import torch

model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(7))).cuda()
torch.save({"model": model.state_dict(), "epoch": 3}, "last.pt")

checkpoint = torch.load("last.pt")  # blamed
model.load_state_dict(checkpoint["model"])
optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
for _ in range(3):
    model(torch.zeros(2048, 4096, device="cuda")).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
