import torch
from torch import nn
from torch.utils.data import DataLoader

layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
model = nn.TransformerEncoder(layer, 8).cuda()
optimizer = torch.optim.AdamW(model.parameters())
# As `from_pretrained` leaves it. This is training all the same.
model.eval()
for batch in DataLoader(torch.zeros(192, 256, 512), batch_size=64):
    loss = model(batch.cuda()).mean()  # blamed
    loss.backward()
    optimizer.step()
