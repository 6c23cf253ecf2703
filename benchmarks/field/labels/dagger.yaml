library: lightning
remedies:
  more_envs: Plays 32 episodes in lockstep in place of 16.
  validate_less: Validates after every fourth iteration in place of every one.
findings:
  - kind: rollout_bound
    remedy: more_envs
    why: It advises more environments for each call of the policy, and 32 is all the episodes of an iteration.
  - kind: validation_bound
    remedy: validate_less
    why: Validation is about a sixth of the run, and it advises check_val_every_n_epoch.
