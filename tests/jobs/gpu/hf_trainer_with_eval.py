"""With the argument `keep`, Trainer gathers every batch's logits on the card."""

import random
import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

keeps = sys.argv[1:] == ["keep"]
rows = [torch.ones(random.Random(index).randint(20, 400), dtype=torch.long) for index in range(120)]


def pad(batch):
    ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True)
    return {"input_ids": ids, "labels": ids}


Trainer(
    GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=16_000)),
    TrainingArguments(
        "out",
        num_train_epochs=2,
        per_device_train_batch_size=4,
        eval_strategy="steps",
        eval_steps=20,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
    ),
    data_collator=pad,
    train_dataset=rows,
    eval_dataset=rows if keeps else rows[:24],
    compute_metrics=(lambda _: {}) if keeps else None,
).train()  # blamed
