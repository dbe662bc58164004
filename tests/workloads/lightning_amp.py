"""A vision transformer under Lightning, in mixed precision, with validation."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SIDE, PATCH, WIDTH, LAYERS, CLASSES, BATCH, STEPS = 64, 4, 384, 8, 100, 64, 8


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, PATCH, stride=PATCH)
        self.positions = nn.Parameter(0.02 * torch.randn((SIDE // PATCH) ** 2, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 6, 4 * WIDTH, activation="gelu", batch_first=True)
        self.blocks = nn.TransformerEncoder(layer, LAYERS)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.blocks(x).mean(1))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = nn.functional.cross_entropy(self(images), labels)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        logits = self(images)
        self.log("val_loss", nn.functional.cross_entropy(logits, labels), prog_bar=True)
        self.log("val_accuracy", (logits.argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-4)


def loader(batches, shuffle):
    count = batches * BATCH
    dataset = TensorDataset(torch.randn(count, 3, SIDE, SIDE), torch.randint(CLASSES, (count,)))
    return DataLoader(dataset, batch_size=BATCH, shuffle=shuffle)


def main():
    L.seed_everything(0)
    trainer = L.Trainer(
        accelerator="gpu", devices=1, precision="16-mixed", max_epochs=1, log_every_n_steps=2
    )
    trainer.fit(Classifier(), loader(STEPS, shuffle=True), loader(2, shuffle=False))


if __name__ == "__main__":
    main()
