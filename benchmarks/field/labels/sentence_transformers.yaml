library: Sentence Transformers
