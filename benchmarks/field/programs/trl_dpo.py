"""Preference tuning of a small Llama with TRL's DPOTrainer, for its default of three epochs.

The frozen reference model scores the same pairs in every epoch, and TRL recomputes the activations by default though
memory is to spare.
"""

import copy

import corpus
import truth
from datasets import Dataset
from transformers import LlamaConfig, LlamaForCausalLM, set_seed
from trl import DPOConfig, DPOTrainer

PAIRS = 112

set_seed(0)
tokenizer = corpus.tokenizer()
dataset = Dataset.from_dict(
    {
        "prompt": corpus.texts(PAIRS, median_words=8, spread=0.2),
        "chosen": [f" {text}" for text in corpus.texts(PAIRS, median_words=16, spread=0.2, seed=1)],
        "rejected": [f" {text}" for text in corpus.texts(PAIRS, median_words=16, spread=0.2, seed=2)],
    }
)
model = LlamaForCausalLM(
    LlamaConfig(vocab_size=2000, hidden_size=128, intermediate_size=384, num_hidden_layers=2, num_attention_heads=4)
)

options = {}
if truth.remedy("fp32"):
    options["bf16"] = False
if truth.remedy("precompute_reference"):
    options["precompute_ref_log_probs"] = True
if truth.remedy("keep_activations"):
    options["activation_checkpointing"] = False
config = DPOConfig(output_dir="out", use_cpu=True, **options)

truth.time_calls(DPOTrainer, "_precompute_ref_logps", "other")
trainer = DPOTrainer(
    model=model, ref_model=copy.deepcopy(model), args=config, train_dataset=dataset, processing_class=tokenizer
)
truth.time_calls(trainer, "_run_epoch", "gradient")
truth.time_calls(trainer, "_maybe_log_save_evaluate", "other")
# A batch has two rows for each pair.
truth.count_calls(trainer, "training_step", lambda model, inputs, *rest: len(inputs["input_ids"]) // 2)
trainer.train()
truth.finish(model)
