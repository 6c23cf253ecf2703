library: pettingzoo
findings:
  - kind: rollout_bound
    label: useless
    why: The environment's step is most of the run, but gymnasium's vectors do not take a PettingZoo environment.
