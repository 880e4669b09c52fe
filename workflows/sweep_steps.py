"""The function that sweep.yaml calls."""

import random


def estimate_pi(seed: int, samples: int) -> float:
    draw = random.Random(seed).random
    return 4 * sum(draw() ** 2 + draw() ** 2 < 1 for _ in range(samples)) / samples
