"""Supervised fine-tuning of a small Llama with TRL's SFTTrainer, on texts whose lengths vary.

Each batch is padded to its longest text, and TRL recomputes the activations by default though memory is to spare.
"""

import corpus
import truth
from datasets import Dataset
from transformers import LlamaConfig, LlamaForCausalLM, set_seed
from trl import SFTConfig, SFTTrainer

set_seed(0)
tokenizer = corpus.tokenizer()
dataset = Dataset.from_dict({"text": corpus.texts(320, median_words=32, spread=0.8)})
model = LlamaForCausalLM(
    LlamaConfig(vocab_size=2000, hidden_size=128, intermediate_size=384, num_hidden_layers=2, num_attention_heads=4)
)

options = {}
if truth.remedy("fp32"):
    options["bf16"] = False
if truth.remedy("group_by_length"):
    options["train_sampling_strategy"] = "group_by_length"
if truth.remedy("keep_activations"):
    options["activation_checkpointing"] = False
config = SFTConfig(output_dir="out", num_train_epochs=1, use_cpu=True, **options)
trainer = SFTTrainer(model=model, args=config, train_dataset=dataset, processing_class=tokenizer)

truth.time_calls(trainer, "_run_epoch", "gradient")
truth.time_calls(trainer, "_maybe_log_save_evaluate", "other")
truth.count_calls(trainer, "training_step", lambda model, inputs, *rest: len(inputs["input_ids"]))
trainer.train()
truth.finish(model)
