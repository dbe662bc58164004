import torch

lstm = torch.nn.LSTM(256, 512).cuda()
head = torch.nn.Linear(512, 4).cuda()
optimizer = torch.optim.SGD(head.parameters())
state = None
for _ in range(99):
    outputs, state = lstm(torch.zeros(64, 64, 256, device="cuda"), state)  # blamed
    loss = head(outputs.detach()).mean()
    loss.backward()
    optimizer.step()
