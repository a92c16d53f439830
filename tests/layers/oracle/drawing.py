"""Seeded draws, and the register of functions that draw each type's arguments."""

INF = float("inf")
DRAWERS = {}  # by type name: (draw, name, shape) -> keyword arguments
RANKS = {}  # by type name: the ranks of input that it is meant for
INPUTS = {}  # by type name: how many inputs it may have


def draws(names, ranks=(1, 2, 3, 4, 5), inputs=(1,)):
    """A # in a name stands for 1d, 2d and 3d."""

    def register(function):
        for name in names.split():
            for rank in (1, 2, 3) if "#" in name else [None]:
                full = name.replace("#", f"{rank}d")
                DRAWERS[full], INPUTS[full] = function, inputs
                RANKS[full] = (rank + 1, rank + 2, rank + 2) if rank else ranks
        return function

    return register


class Draw:
    def __init__(self, rng):
        self.rng = rng

    def chance(self, probability):
        return self.rng.random() < probability

    def of(self, *values):
        return self.rng.choice(values)

    def int(self, low, high):
        return self.rng.randint(low, high)

    def flag(self):
        return self.chance(0.5)

    def near(self, size):
        """The size, or now and then a wrong one."""
        return size if self.chance(0.95) else self.int(1, 6)

    def size(self, shape, axis):
        size = shape[axis] if -len(shape) <= axis < len(shape) else 2
        return self.near(2 if size == "N" else size)

    def divisor(self, size):
        return self.near(self.of(*(d for d in range(1, size + 1) if size % d == 0)))

    def per_axis(self, rank, low, high):
        values = [self.int(low, high) for _ in range(rank)]
        return self.of(values[0], values[0], tuple(values), tuple(values), values)

    def axis(self, shape, extra=0):
        rank = len(shape) + extra + self.chance(0.05)
        return self.int(-rank, rank - 1) if rank else self.of(0, -1)

    def axes(self, shape):
        several = tuple(self.axis(shape) for _ in range(self.int(0, 2)))
        return self.of(self.axis(shape), self.axis(shape), several, None)

    def some(self, **optional):
        return {key: value for key, value in optional.items() if self.flag()}
