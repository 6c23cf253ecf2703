"""GRPO on a tiny Llama with TRL's GRPOTrainer, and a reward that counts the distinct words of a completion.

GRPOConfig turns on bf16 and activation checkpointing, and neither pays for a model of this size on a CPU.
"""

import corpus
import truth
from datasets import Dataset
from transformers import LlamaConfig, LlamaForCausalLM, set_seed
from trl import GRPOConfig, GRPOTrainer


def distinct_words(completions, **kwargs):
    return [float(len(set(completion.split()))) for completion in completions]


set_seed(0)
tokenizer = corpus.tokenizer()
model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=4,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
)
arguments = GRPOConfig(
    output_dir="grpo",
    use_cpu=True,
    max_steps=20,
    max_completion_length=48,
    bf16=False if truth.remedy("fp32") else None,
    activation_checkpointing=False if truth.remedy("keep_activations") else None,
)
trainer = GRPOTrainer(
    model=model,
    args=arguments,
    reward_funcs=distinct_words,
    train_dataset=Dataset.from_dict({"prompt": corpus.texts(200, median_words=24, spread=0.4)}),
    processing_class=tokenizer,
)

truth.time_calls(GRPOTrainer, "_run_epoch", "gradient")
truth.time_calls(GRPOTrainer, "_generate_and_score_completions", "rollout")
truth.time_calls(GRPOTrainer, "_maybe_log_save_evaluate", "other")
truth.count_calls(GRPOTrainer, "_compute_loss", lambda self, model, inputs: len(inputs["completion_ids"]))
trainer.train()
truth.finish(model)
