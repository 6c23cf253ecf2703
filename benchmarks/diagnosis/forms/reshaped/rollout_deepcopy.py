"""A wrapper deep-copies the environment inside each of its steps, only to report its state.

phase: [rollout, hooks]
"""

from copy import deepcopy

import gymnasium as gym
import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader


class PreviousState(gym.Wrapper):
    def step(self, action):
        before = deepcopy(self.env)  # the cause
        observation, reward, terminated, truncated, info = self.env.step(action)
        info["previous_state"] = before.unwrapped.state
        return observation, reward, terminated, truncated, info


class Imitator(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.policy = nn.Sequential(nn.Linear(4, 1024), nn.Tanh(), nn.Linear(1024, 1024), nn.Tanh(), nn.Linear(1024, 2))
        self.env = PreviousState(gym.make("CartPole-v1"))
        self.env.reset(seed=0)
        self.env.action_space.seed(0)
        self.states = torch.zeros(640, 4)

    def on_train_epoch_start(self):
        for index in range(len(self.states)):
            _, _, terminated, truncated, info = self.env.step(self.env.action_space.sample())
            self.states[index] = torch.as_tensor(info["previous_state"])
            if terminated or truncated:
                self.env.reset()

    def training_step(self, indices, batch_idx):
        states = self.states[indices]
        expert_actions = (states[:, 2] + states[:, 3] > 0).long()
        return nn.functional.cross_entropy(self.policy(states), expert_actions)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=13, logger=False, enable_checkpointing=False)
    trainer.fit(Imitator(), DataLoader(range(640), batch_size=32, shuffle=True))
