"""A transformers Trainer that trains a small GPT-2 and reports its next-token accuracy with `compute_metrics`.

The Trainer keeps the logits of the whole evaluation set, and copies them again at each batch, when the metric needs
only the best token.
"""

import corpus
import truth
from datasets import Dataset
from transformers import (
    DataCollatorForLanguageModeling,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainingArguments,
    set_seed,
)


def compute_metrics(evaluation):
    predictions, labels = evaluation
    if not truth.remedy("reduce_logits"):
        predictions = predictions.argmax(-1)
    return {"accuracy": (predictions[:, :-1] == labels[:, 1:]).mean()}


def best_tokens(logits, labels):
    return logits.argmax(-1)


set_seed(0)
tokenizer = corpus.tokenizer()
dataset = Dataset.from_dict({"text": corpus.texts(640, median_words=64)})
dataset = dataset.map(lambda rows: tokenizer(rows["text"]), batched=True, remove_columns="text")
splits = dataset.train_test_split(test_size=0.25, seed=0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=2000, n_positions=64, n_embd=64, n_layer=2, n_head=4))

schedule = {"eval_strategy": "epoch"}
if truth.remedy("evaluate_once"):
    schedule = {"eval_strategy": "steps", "eval_steps": 180}
trainer = Trainer(
    model=model,
    args=TrainingArguments(output_dir="out", **schedule),
    train_dataset=splits["train"],
    eval_dataset=splits["test"],
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    compute_metrics=compute_metrics,
    preprocess_logits_for_metrics=best_tokens if truth.remedy("reduce_logits") else None,
)

truth.time_calls(trainer, "_run_epoch", "gradient")
truth.time_calls(trainer, "_maybe_log_save_evaluate", "other")
truth.time_calls(trainer, "evaluate", "validation")
truth.count_calls(trainer, "training_step", lambda model, inputs, *rest: len(inputs["input_ids"]))
trainer.train()
truth.finish(model)
