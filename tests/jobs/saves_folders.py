"""Has each library write a checkpoint folder."""

import torch
import torch.distributed.checkpoint as dcp
import transformers

config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, n_positions=8, vocab_size=16)
model = transformers.GPT2LMHeadModel(config)
examples = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
arguments = transformers.TrainingArguments("trainer", max_steps=1, use_cpu=True, report_to=[])
transformers.Trainer(model, arguments, train_dataset=examples).train()
model.save_pretrained("sharded", max_shard_size=2000)
dcp.save({"weight": torch.ones(99), "step": 1}, checkpoint_id="distributed")
