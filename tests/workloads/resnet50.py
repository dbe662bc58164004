"""ResNet-50 on images of ImageNet's size."""

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms

SIDE, CLASSES, BATCH, STEPS = 224, 1000, 64, 8


def main():
    torch.manual_seed(0)
    device = torch.device("cuda")
    transform = transforms.Compose(
        [
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    dataset = datasets.FakeData(BATCH * STEPS, (3, SIDE, SIDE), CLASSES, transform)
    loader = DataLoader(dataset, batch_size=BATCH, shuffle=True, num_workers=2, pin_memory=True)
    model = models.resnet50(num_classes=CLASSES).to(device)
    criterion = nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)
    for step, (images, labels) in enumerate(loader):
        images = images.to(device, non_blocking=True)
        labels = labels.to(device, non_blocking=True)
        logits = model(images)
        loss = criterion(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        accuracy = (logits.argmax(1) == labels).float().mean().item()
        print(f"step {step} loss {loss.item():.3f} accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
