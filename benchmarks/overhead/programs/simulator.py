"""A policy gradient on a simulator that is made of small Python objects. Its argument: the seconds to train."""

import gymnasium
import numpy as np
import pace
import torch
from torch.distributions import Categorical

BODIES, TICKS, HORIZON = 200, 20, 32


class Body:
    def __init__(self, stiffness):
        self.position, self.speed, self.stiffness = 1.0, 0.0, stiffness

    def force(self, push):
        return push - self.stiffness * self.position - 0.1 * self.speed

    def move(self, push):
        self.speed += 0.01 * self.force(push)
        self.position += 0.01 * self.speed


class Springs(gymnasium.Env):
    def __init__(self):
        self.bodies = [Body(1 + index / BODIES) for index in range(BODIES)]

    def observe(self):
        return np.array([self.bodies[0].position, self.bodies[0].speed], np.float32)

    def reset(self, *, seed=None, options=None):
        return self.observe(), {}

    def step(self, action):
        for _ in range(TICKS):
            for body in self.bodies:
                body.move(action - 0.5)
        return self.observe(), -abs(self.bodies[0].position), False, False, {}


torch.manual_seed(0)
env, actor = Springs(), torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(actor.parameters(), lr=1e-3)
states, actions, rewards = torch.zeros(HORIZON, 2), torch.zeros(HORIZON), torch.zeros(HORIZON)
pace.start()
observation, _ = env.reset()
while True:
    for time in range(HORIZON):
        states[time] = torch.tensor(observation)
        with torch.no_grad():
            actions[time] = Categorical(logits=actor(states[time])).sample()
        observation, rewards[time], *_ = env.step(actions[time].item())
    optimizer.zero_grad()
    (-Categorical(logits=actor(states)).log_prob(actions) * rewards).mean().backward()
    optimizer.step()
    if pace.is_over():
        break
