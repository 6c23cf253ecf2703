"""A small BERT trained on pairs of texts by SentenceTransformerTrainer, with an evaluator after each epoch."""

import random

import corpus
import truth
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import BertConfig, BertModel, set_seed


def sentences(count, seed):
    return corpus.texts(count, median_words=16, spread=0.3, seed=seed)


set_seed(0)
config = BertConfig(vocab_size=2000, hidden_size=128, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4)
BertModel(config).save_pretrained("base")
corpus.tokenizer().save_pretrained("base")
model = SentenceTransformer("./base")

dataset = Dataset.from_dict({"anchor": sentences(480, seed=0), "positive": sentences(480, seed=1)})
scores = [random.random() for _ in range(400)]
evaluator = EmbeddingSimilarityEvaluator(sentences(400, seed=2), sentences(400, seed=3), scores)
arguments = SentenceTransformerTrainingArguments(
    output_dir="out", per_device_train_batch_size=16, batch_sampler="no_duplicates", eval_strategy="epoch"
)
trainer = SentenceTransformerTrainer(
    model=model, args=arguments, train_dataset=dataset, loss=MultipleNegativesRankingLoss(model), evaluator=evaluator
)

truth.time_calls(trainer, "_run_epoch", "gradient")
truth.time_calls(trainer, "_maybe_log_save_evaluate", "other")
truth.time_calls(trainer, "evaluate", "validation")
truth.count_calls(trainer, "training_step", lambda model, inputs, *rest: len(inputs["anchor_input_ids"]))
trainer.train()
truth.finish(model)
