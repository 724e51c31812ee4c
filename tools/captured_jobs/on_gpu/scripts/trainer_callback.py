import os

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

os.environ.update(NCCL_HOSTID="h" + os.environ["RANK"], LOCAL_RANK="0")


def rows(n):
    ids = torch.randint(0, 40, (n, 32), generator=torch.Generator().manual_seed(n))
    return [{"input_ids": r, "labels": r.clone()} for r in ids]


model = GPT2LMHeadModel(
    GPT2Config(vocab_size=256, n_positions=32, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
)


class TargetLoss(TrainerCallback):
    def on_log(self, args, state, control, logs=None, **kw):
        if state.is_world_process_zero and state.global_step >= 10 and logs.get("loss", 99) < 5.2:
            control.should_training_stop = True


args = TrainingArguments(
    "out",
    max_steps=60,
    per_device_train_batch_size=8,
    learning_rate=2e-3,
    logging_steps=5,
    save_strategy="no",
    report_to=[],
    ddp_timeout=20,
    ddp_find_unused_parameters=False,
)
trainer = Trainer(model=model, args=args, train_dataset=rows(1024), callbacks=[TargetLoss()])
trainer.train()
trainer.save_model("out/final")
