library: Transformers
remedies:
  reduce_logits: Keeps only each position's best token, with `preprocess_logits_for_metrics`.
  evaluate_once: Evaluates after the last step only.
waste: [reduce_logits]
findings:
  - kind: validation_bound
    matches: preprocess_logits_for_metrics
    remedy: reduce_logits
    why: About half of the evaluation goes into joining the logits.
  - kind: validation_bound
    remedy: evaluate_once
    why: Evaluating less often saves time, though each evaluation still keeps all the logits.
