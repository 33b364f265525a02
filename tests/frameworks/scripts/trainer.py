"""The Transformers trainer, with accumulation and activation checkpointing."""

import argparse

import torch
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("out")
parser.add_argument("--resume")
parser.add_argument("--random-collator", action="store_true")
parser.add_argument("--late-seed", action="store_true")
options = parser.parse_args()


def collate(rows):
    tokens = torch.stack(rows)
    masked = torch.rand(tokens.shape) < 0.5 if options.random_collator else tokens % 2 == 0  # collates
    return {"input_ids": tokens.masked_fill(masked, 0), "labels": tokens}


if options.late_seed:
    torch.seed()  # unseeded
else:
    set_seed(0)
sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
model = BertForMaskedLM(BertConfig(vocab_size=32, **sizes))
arguments = TrainingArguments(
    options.out,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    gradient_checkpointing=True,
    max_steps=9,
    save_steps=3,
    use_cpu=True,
    report_to="none",
)
rows = list((torch.arange(24 * 6).reshape(24, 6) * 7) % 31)
Trainer(model, arguments, collate, rows).train(resume_from_checkpoint=options.resume)  # saves
