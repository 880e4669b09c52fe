"""Makes the samples of train.yaml."""

import numpy as np


def make(out: str, count: int = 4096, size: int = 24) -> None:
    """Each is a blurred and noisy image of some discs, and then the sharp one."""
    random = np.random.default_rng(0)
    y, x = np.mgrid[:size, :size]
    sharp = np.zeros((count, size, size))
    for _ in range(3):
        row, column, radius = random.uniform([0, 0, 2], [size, size, 6], (count, 3)).T[:, :, None, None]
        sharp = np.maximum(sharp, np.hypot(y - row, x - column) < radius)
    frequency = np.hypot(*np.meshgrid(np.fft.fftfreq(size), np.fft.fftfreq(size)))
    blurred = np.fft.ifft2(np.fft.fft2(sharp) * np.exp(-((8 * frequency) ** 2))).real
    noisy = blurred + random.normal(0, 0.05, blurred.shape)
    np.save(out, np.stack([noisy, sharp], axis=1).astype("float32"))
