"""A clipped policy gradient on PettingZoo's Pursuit, with one network that all the pursuers share."""

import numpy as np
import pettingzoo
import torch
import truth
from torch import nn
from torch.distributions import Categorical

EPISODES, CYCLES, EPOCHS, BATCH_SIZE, DISCOUNT, CLIP = 6, 125, 3, 32, 0.99, 0.1


class Agent(nn.Module):
    def __init__(self, actions):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(400, 128), nn.ReLU())
        self.actor, self.critic = nn.Linear(128, actions), nn.Linear(128, 1)

    def forward(self, views):
        hidden = self.trunk(views.permute(0, 3, 1, 2))
        return Categorical(logits=self.actor(hidden)), self.critic(hidden).squeeze(1)


@torch.no_grad()
def play(env, agent, seed):
    observations, _ = env.reset(seed=seed)
    steps = []
    while env.agents:
        names = list(env.agents)
        views = torch.as_tensor(np.stack([observations[name] for name in names]))
        policy, values = agent(views)
        actions = policy.sample()
        observations, rewards, _, _, _ = env.step(dict(zip(names, actions.tolist(), strict=True)))
        earned = torch.tensor([rewards[name] for name in names], dtype=torch.float32)
        steps.append((views, actions, policy.log_prob(actions), values, earned))
    return [torch.stack(column) for column in zip(*steps, strict=True)]


def learn(agent, optimizer, *episode):
    views, actions, old_log_probs, old_values, rewards = episode
    returns = rewards.clone()
    for cycle in reversed(range(len(returns) - 1)):
        returns[cycle] += DISCOUNT * returns[cycle + 1]
    advantages = returns - old_values
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    columns = (views, actions, old_log_probs, returns, advantages)
    views, actions, old_log_probs, returns, advantages = (column.flatten(0, 1) for column in columns)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(views)).split(BATCH_SIZE):
            policy, values = agent(views[rows])
            ratio = (policy.log_prob(actions[rows]) - old_log_probs[rows]).exp()
            gain = torch.min(ratio * advantages[rows], ratio.clamp(1 - CLIP, 1 + CLIP) * advantages[rows])
            loss = 0.1 * (values - returns[rows]).square().mean() - gain.mean() - 0.01 * policy.entropy().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            truth.count_step(len(rows))


torch.manual_seed(0)
env = pettingzoo.make("parallel", "sisl/pursuit-v6", max_cycles=CYCLES)
agent = Agent(env.action_space(env.possible_agents[0]).n)
optimizer = torch.optim.Adam(agent.parameters(), lr=1e-3)
for number in range(EPISODES):
    with truth.part("rollout"):
        episode = play(env, agent, seed=number)
    with truth.part("gradient"):
        learn(agent, optimizer, *episode)
    with truth.part("other"):
        print(f"episode {number}: return {episode[-1].sum(0).mean():.2f}")
truth.finish(agent)
