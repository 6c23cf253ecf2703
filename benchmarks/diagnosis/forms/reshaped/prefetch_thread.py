"""An executor's thread cannot keep up, because a transform object filters every image before it is shrunk.

phase: data
"""

from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import nn


class Thumbnail:
    def __call__(self, photo):
        smooth = photo.filter(ImageFilter.MedianFilter(3))  # the cause
        return np.asarray(smooth.reduce(4))


def load_batch(photos, transform):
    images = np.stack([transform(photo) for photo in photos])
    return torch.from_numpy(images).flatten(1) / 255


def prefetched_batches(photos, transform, count):
    pending = deque()
    with ThreadPoolExecutor(max_workers=1) as executor:
        for _ in range(count):
            pending.append(executor.submit(load_batch, photos, transform))
            if len(pending) > 4:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    pixels = np.random.default_rng(0).integers(256, size=(16, 112, 112), dtype=np.uint8)
    photos = [Image.fromarray(photo) for photo in pixels]
    model = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 784))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for images in prefetched_batches(photos, Thumbnail(), 160):
        loss = nn.functional.mse_loss(model(images), images)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
