"""Models for the profile and packing benchmarks, each with a loss on a dummy batch.

`MODELS[name](device)` builds one with random weights. With `small`, it is quick on a CPU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

MELS = 80


@dataclass
class Case:
    model: nn.Module
    # It takes the batch size and then the lengths.
    loss: Callable[..., Tensor]
    dims: dict[str, Any]
    # The largest batch that the checks draw.
    most: int = 64

    def __post_init__(self) -> None:
        self.model.train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)

    def step(self, batch: int, *lengths: int) -> None:
        self.loss(batch, *lengths).backward()  # type: ignore[no-untyped-call, unused-ignore]
        self.optimizer.step()
        self.optimizer.zero_grad()


def _hub(device: str, model: str, config: str, **settings: Any) -> Any:
    transformers = import_module("transformers")
    with torch.device(device):
        return getattr(transformers, model)(getattr(transformers, config)(**settings)).to(device)


def _tokens(device: str, *shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.long, device=device)


def _padding_mask(device: str, batch: int, length: int) -> Tensor:
    """Transformers drops a mask that hides nothing, and real batches have padding."""
    mask = _tokens(device, batch, length)
    mask[0, max(1, length - 1) :] = 0
    return mask


def _encoder(width: int, layers: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)


def _language_loss(model: Any, device: str) -> Callable[[int, int], Any]:
    def loss(batch: int, text: int) -> Any:
        tokens, mask = _tokens(device, batch, text), _padding_mask(device, batch, text)
        return model(tokens, attention_mask=mask, labels=tokens, use_cache=False).loss

    return loss


def gpt2(device: str, small: bool = False) -> Case:
    sizes = {"n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 500} if small else {}
    model = _hub(device, "GPT2LMHeadModel", "GPT2Config", bos_token_id=0, eos_token_id=0, **sizes)
    return Case(model, _language_loss(model, device), {"text": 256 if small else 1024}, 32)


def qwen(device: str, small: bool = False, checkpoints: bool = False) -> Case:
    """With SDPA, under autocast."""
    width, layers, words = (64, 2, 500) if small else (896, 8, 151_936)
    model = _hub(
        device,
        "Qwen2ForCausalLM",
        "Qwen2Config",
        hidden_size=width,
        intermediate_size=5 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 32,
        num_key_value_heads=2,
        vocab_size=words,
        tie_word_embeddings=True,
    )
    if checkpoints:
        model.gradient_checkpointing_enable()
    loss = torch.autocast(device, torch.bfloat16)(_language_loss(model, device))
    return Case(model, loss, {"text": 256 if small else 2048}, 16)


def t5(device: str, small: bool = False) -> Case:
    """T5-small, from frames of audio to text."""
    sizes = {"d_model": 64, "d_ff": 128, "d_kv": 8, "num_layers": 2, "vocab_size": 500}
    model = _hub(
        device,
        "T5ForConditionalGeneration",
        "T5Config",
        decoder_start_token_id=0,
        **(sizes if small else {}),
    )

    def loss(batch: int, audio: int, text: int) -> Any:
        frames, mask = _tokens(device, batch, audio), _padding_mask(device, batch, audio)
        labels = _tokens(device, batch, text)
        return model(frames, attention_mask=mask, labels=labels, use_cache=False).loss

    return Case(model, loss, {"audio": 200, "text": 80} if small else {"audio": 900, "text": 400})


def whisper(device: str, small: bool = False) -> Case:
    """Whisper-tiny. Its encoder takes audio of one length only."""
    sizes = {
        "d_model": 48,
        "encoder_layers": 2,
        "decoder_layers": 2,
        "encoder_ffn_dim": 96,
        "decoder_ffn_dim": 96,
        "vocab_size": 500,
        "pad_token_id": 0,
        "decoder_start_token_id": 0,
        "max_source_positions": 100,
    }
    model = _hub(
        device, "WhisperForConditionalGeneration", "WhisperConfig", **(sizes if small else {})
    )

    def loss(batch: int, text: int) -> Any:
        mels = torch.zeros(batch, MELS, 2 * model.config.max_source_positions, device=device)
        return model(mels, labels=_tokens(device, batch, text), use_cache=False).loss

    return Case(model, loss, {"text": 200 if small else 448}, 32)


def resnet(device: str, small: bool = False) -> Case:
    """ResNet-50."""
    models = import_module("torchvision.models")
    with torch.device(device):
        model = (
            models.ResNet(models.resnet.Bottleneck, [1, 1, 1, 1], width_per_group=8)
            if small
            else models.resnet50()
        )

    def loss(batch: int, height: int, width: int) -> Tensor:
        images = torch.zeros(batch, 3, height, width, device=device)
        return functional.cross_entropy(model(images), _tokens(device, batch))

    # Batch norm needs more than one value in each channel.
    side = range(33, 129 if small else 513)
    return Case(model, loss, {"height": side, "width": side}, 16 if small else 64)


def lstm_decoder(device: str, small: bool = False) -> Case:
    """An LSTM over audio, and a decoder that gives one token at a time, in a Python loop."""
    width, words = (64, 200) if small else (512, 1000)
    parts: Any = nn.ModuleDict(
        {
            "encode": nn.LSTM(MELS, width, batch_first=True),
            "embed": nn.Embedding(words, width),
            "cell": nn.LSTMCell(2 * width, width),
            "out": nn.Linear(2 * width, words),
        }
    ).to(device)

    def loss(batch: int, audio: int, text: int) -> Tensor:
        memory, _ = parts.encode(torch.zeros(batch, audio, MELS, device=device))
        tokens = _tokens(device, batch, text)
        context, state, outputs = memory.new_zeros(batch, width), None, []
        for token in tokens.unbind(1):
            state = parts.cell(torch.cat([parts.embed(token), context], 1), state)
            scores = torch.bmm(memory, state[0][:, :, None]).softmax(1)
            context = torch.bmm(scores.transpose(1, 2), memory)[:, 0]
            outputs.append(parts.out(torch.cat([state[0], context], 1)))
        return functional.cross_entropy(torch.stack(outputs, 2), tokens)

    return Case(parts, loss, {"audio": 150 if small else 400, "text": 30 if small else 60}, 128)


def tacotron(device: str, small: bool = False) -> Case:
    """A looping decoder whose additive attention keeps a large tensor for each frame."""
    width = 64 if small else 512
    parts: Any = nn.ModuleDict(
        {
            "embed": nn.Embedding(200, width),
            "encode": nn.LSTM(width, width, batch_first=True),
            "cell": nn.LSTMCell(MELS + width, width),
            "query": nn.Linear(width, width // 4),
            "key": nn.Linear(width, width // 4),
            "score": nn.Linear(width // 4, 1),
            "out": nn.Linear(2 * width, MELS),
        }
    ).to(device)

    def loss(batch: int, text: int, frames: int) -> Tensor:
        memory, _ = parts.encode(parts.embed(_tokens(device, batch, text)))
        keys, mels = parts.key(memory), torch.zeros(batch, frames, MELS, device=device)
        context, state, outputs = memory.new_zeros(batch, width), None, []
        for mel in mels.unbind(1):
            state = parts.cell(torch.cat([mel, context], 1), state)
            scores = parts.score(torch.tanh(keys + parts.query(state[0])[:, None]))
            context = torch.bmm(scores.softmax(1).transpose(1, 2), memory)[:, 0]
            outputs.append(parts.out(torch.cat([state[0], context], 1)))
        return functional.mse_loss(torch.stack(outputs, 1), mels)

    return Case(parts, loss, {"text": 150, "frames": 40 if small else 120}, 128)


def transducer(device: str, small: bool = False) -> Case:
    """An encoder, a predictor, and a joint network over every pair of frame and token."""
    width, layers, words = (64, 1, 64) if small else (512, 6, 1024)
    parts: Any = nn.ModuleDict(
        {
            "front": nn.Linear(MELS, width),
            "encode": _encoder(width, layers),
            "embed": nn.Embedding(words, width),
            "predict": nn.LSTM(width, width, batch_first=True),
            "joint": nn.Linear(width, words + 1),
        }
    ).to(device)

    def loss(batch: int, audio: int, text: int) -> Tensor:
        heard = parts.encode(parts.front(torch.zeros(batch, audio, MELS, device=device)))
        said, _ = parts.predict(parts.embed(_tokens(device, batch, text + 1)))
        scores: Tensor = parts.joint(torch.relu(heard[:, :, None] + said[:, None]))
        return -scores.log_softmax(-1).mean()

    return Case(
        parts, loss, {"audio": 100, "text": 40} if small else {"audio": 900, "text": 400}, 16
    )


def audio_lm(device: str, small: bool = False) -> Case:
    """An audio encoder before a language model with 150,000 words, which sees both in a row."""
    width, layers, words = (64, 1, 1000) if small else (512, 4, 150_000)
    parts: Any = nn.ModuleDict(
        {
            "front": nn.Conv1d(MELS, width, 9, stride=4, padding=4),
            "encode": _encoder(width, 2 * layers),
            "pool": nn.Conv1d(width, width, 2, stride=2),
            "embed": nn.Embedding(words, width),
            "decode": _encoder(width, layers),
            "head": nn.Linear(width, words, bias=False),
        }
    ).to(device)

    def loss(batch: int, audio: int, text: int, total: int) -> Tensor:
        frames = parts.front(torch.zeros(batch, MELS, 8 * audio, device=device))
        heard = parts.pool(parts.encode(frames.transpose(1, 2)).transpose(1, 2)).transpose(1, 2)
        both = torch.cat([heard, parts.embed(_tokens(device, batch, text))], 1)
        # Each example's audio and text are joined without padding, and the result is padded.
        scores = parts.head(parts.decode(functional.pad(both, (0, 0, 0, total - audio - text))))
        return functional.cross_entropy(scores.flatten(0, 1), _tokens(device, batch * total))

    dims = (
        {"audio": 90, "text": 40, "total": 110}
        if small
        else {"audio": 900, "text": 400, "total": 1300}
    )
    return Case(parts, loss, dims, 16)


def wav2vec2(device: str, small: bool = False, conformer: bool = False) -> Case:
    """Its length is in samples."""
    sizes = {
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "intermediate_size": 128,
        "conv_dim": [32] * 7,
    }
    name = "Wav2Vec2Conformer" if conformer else "Wav2Vec2"
    model = _hub(
        device,
        f"{name}Model",
        f"{name}Config",
        layerdrop=0.0,
        **(sizes if small else {"num_hidden_layers": 6}),
    )

    def loss(batch: int, samples: int) -> Any:
        return model(torch.zeros(batch, samples, device=device)).last_hidden_state.mean()

    return Case(model, loss, {"samples": range(4000, 48_001 if small else 320_001)}, 16)


def vit(device: str, small: bool = False) -> Case:
    sizes = {
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "intermediate_size": 128,
    }
    model = _hub(device, "ViTForImageClassification", "ViTConfig", **(sizes if small else {}))

    def loss(batch: int, side: int) -> Any:
        images = torch.zeros(batch, 3, side, side, device=device)
        return model(images, labels=_tokens(device, batch), interpolate_pos_encoding=True).loss

    return Case(model, loss, {"side": range(32, 225 if small else 513)})


def unet(device: str, small: bool = False) -> Case:
    widths = [(8 if small else 64) << level for level in range(4)]

    def block(given: int, made: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(given, made, 3, padding=1), nn.GroupNorm(4, made), nn.SiLU())

    down = nn.ModuleList(map(block, [3, *widths], widths))
    up = nn.ModuleList(block(3 * width, width) for width in widths[-2::-1])

    def loss(batch: int, height: int, width: int) -> Tensor:
        skips = [down[0](torch.zeros(batch, 3, height, width, device=device))]
        for layer in down[1:]:
            skips.append(layer(functional.max_pool2d(skips[-1], 2)))
        image: Tensor = skips.pop()
        for layer in up:
            skip = skips.pop()
            image = layer(torch.cat([skip, functional.interpolate(image, skip.shape[2:])], 1))
        return image.square().mean()

    side = range(16, 97 if small else 513)
    return Case(nn.ModuleList([down, up]).to(device), loss, {"height": side, "width": side}, 16)


MODELS: dict[str, Callable[..., Case]] = {
    "gpt2": gpt2,
    "t5": t5,
    "whisper": whisper,
    "resnet": resnet,
    "lstm_decoder": lstm_decoder,
    "audio_lm": audio_lm,
    "transducer": transducer,
    "tacotron": tacotron,
    "qwen": qwen,
    "qwen_checkpointed": partial(qwen, checkpoints=True),
    "wav2vec2": wav2vec2,
    "conformer": partial(wav2vec2, conformer=True),
    "vit": vit,
    "unet": unet,
}
