import torch
from torch.utils.data import DataLoader

model = torch.nn.Conv2d(3, 150, 1).cuda()
optimizer = torch.optim.Adam(model.parameters())
loader = DataLoader(torch.zeros(1, 3, 128, 128).expand(400, -1, -1, -1), batch_size=8)
for _, images in zip(range(5), loader, strict=False):
    model(images.cuda()).mean().backward()
    optimizer.step()

results = {"masks": [], "sizes": []}
with torch.inference_mode():
    for images in loader:
        results["masks"].append(model(images.cuda()))  # blamed
        results["sizes"].append(len(images))
