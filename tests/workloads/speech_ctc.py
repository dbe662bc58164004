"""A speech recogniser: spectrogram, convolution, bidirectional LSTM and CTC."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader, Dataset

RATE, WINDOW, HOP, LETTERS = 16_000, 400, 160, 29
LONGEST_SECONDS, WIDTH, LAYERS, BATCH, STEPS = 12, 512, 4, 16, 8


class Utterances(Dataset):
    def __len__(self):
        return BATCH * STEPS

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        samples = torch.randint(RATE, LONGEST_SECONDS * RATE, (), generator=generator).item()
        text = torch.randint(1, LETTERS, (12 * samples // RATE,), generator=generator)
        return 0.1 * torch.randn(samples, generator=generator), text


def pad(sequences):
    return pad_sequence(sequences, batch_first=True), torch.tensor([len(s) for s in sequences])


def collate(examples):
    audio, text = zip(*examples, strict=True)
    return *pad(audio), *pad(text)


class Recogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(WINDOW))
        self.subsample = nn.Sequential(
            nn.Conv1d(WINDOW // 2 + 1, WIDTH, 5, stride=2, padding=2),
            nn.BatchNorm1d(WIDTH),
            nn.ReLU(),
        )
        self.lstm = nn.LSTM(WIDTH, WIDTH, LAYERS, batch_first=True, dropout=0.1, bidirectional=True)
        self.head = nn.Linear(2 * WIDTH, LETTERS)

    def forward(self, audio, samples):
        spectrum = torch.stft(audio, WINDOW, HOP, window=self.window, return_complex=True)
        x = self.subsample(spectrum.abs().log1p()).transpose(1, 2)
        frames = samples // HOP // 2 + 1
        packed = pack_padded_sequence(x, frames.cpu(), batch_first=True, enforce_sorted=False)
        x, _ = pad_packed_sequence(self.lstm(packed)[0])
        return self.head(x).log_softmax(-1), frames


def main():
    torch.manual_seed(0)
    device = torch.device("cuda")
    loader = DataLoader(Utterances(), batch_size=BATCH, shuffle=True, collate_fn=collate)
    model = Recogniser().to(device)
    criterion = nn.CTCLoss(zero_infinity=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-4)
    for step, batch in enumerate(loader):
        audio, samples, text, letters = (tensor.to(device) for tensor in batch)
        log_probs, frames = model(audio, samples)
        loss = criterion(log_probs, text, frames, letters)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        print(f"step {step} loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
