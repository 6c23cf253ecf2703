library: skrl
remedies:
  more_envs: Steps 16 environments in lockstep, for the same number of transitions and updates.
waste: [more_envs]
findings:
  - kind: rollout_bound
    matches: Step more environments|Use more of them
    remedy: more_envs
    why: The networks are called once for each transition, and a batch of environments shares those calls.
  - kind: rollout_bound
    matches: Make that line cheaper
    label: useless
    why: The line is skrl's call of Gymnasium's step, about 7% of the twin's run, and the training needs every step.
