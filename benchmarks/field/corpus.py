"""Made-up text and a tokenizer for it, so that the language programs need no download."""

import random

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

SPECIAL_TOKENS = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}


def tokenizer(vocabulary=2000):
    """It has a token for each word of `texts`."""
    words = [*SPECIAL_TOKENS.values(), *(f"w{number}" for number in range(vocabulary - len(SPECIAL_TOKENS)))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, **SPECIAL_TOKENS)


def texts(count, median_words, spread=0.0, most_words=512, vocabulary=2000, seed=0):
    """Their lengths are log-normal, as in real corpora. `spread` is the deviation of the lengths' logarithm."""
    generator = random.Random(seed)
    made = []
    for _ in range(count):
        length = min(max(round(median_words * generator.lognormvariate(0, spread)), 2), most_words)
        numbers = generator.choices(range(vocabulary - len(SPECIAL_TOKENS)), k=length)
        made.append(" ".join(f"w{number}" for number in numbers))
    return made
