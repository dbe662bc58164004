"""GPT-2 with the Hugging Face Trainer."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

CONTEXT, BATCH, STEPS = 512, 8, 8


def main():
    set_seed(0)
    config = GPT2Config()
    examples = [
        {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
        for tokens in torch.randint(config.vocab_size, (BATCH * STEPS, CONTEXT))
    ]
    arguments = TrainingArguments(
        output_dir="gpt2-output",
        per_device_train_batch_size=BATCH,
        max_steps=STEPS,
        logging_steps=2,
        save_strategy="no",
        report_to="none",
    )
    Trainer(model=GPT2LMHeadModel(config), args=arguments, train_dataset=examples).train()


if __name__ == "__main__":
    main()
