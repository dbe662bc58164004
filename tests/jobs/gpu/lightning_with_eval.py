import random

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader


class Tagger(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(256, 4, batch_first=True)

    def training_step(self, batch):
        return self.encoder(batch).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), batch_size=len(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def loader(count, size):
    rows = [torch.zeros(random.Random(index).randint(50, 900), 256) for index in range(count)]
    return DataLoader(rows, size, collate_fn=lambda it: nn.utils.rnn.pad_sequence(it, True))


quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(accelerator="cuda", devices=1, max_epochs=3, **quiet)
trainer.fit(Tagger(), loader(80, 4), loader(48, 16))
