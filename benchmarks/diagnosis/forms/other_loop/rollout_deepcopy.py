"""Each step of a plain loop's rollout deep-copies the environment, only to keep its state.

phase: [rollout, data, hooks]
"""

import copy

import gymnasium as gym
import torch
from torch import nn


def main():
    torch.manual_seed(0)
    policy = nn.Sequential(nn.Linear(4, 1024), nn.Tanh(), nn.Linear(1024, 1024), nn.Tanh(), nn.Linear(1024, 2))
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.01)
    env = gym.make("CartPole-v1")
    env.reset(seed=0)
    env.action_space.seed(0)
    visited = torch.zeros(640, 4)
    for _ in range(13):
        for index in range(len(visited)):
            snapshot = copy.deepcopy(env)  # the cause
            visited[index] = torch.as_tensor(snapshot.unwrapped.state)
            _, _, terminated, truncated, _ = env.step(env.action_space.sample())
            if terminated or truncated:
                env.reset()
        for indices in torch.randperm(len(visited)).split(32):
            states = visited[indices]
            expert_actions = (states[:, 2] + states[:, 3] > 0).long()
            loss = nn.functional.cross_entropy(policy(states), expert_actions)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


if __name__ == "__main__":
    main()
