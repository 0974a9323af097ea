"""The division of parameters among ranks."""

import itertools
import random

from hvdcpp.torch._sharding.partition import divide


def heaviest(sizes, owners, members):
    return max(sum(size for size, owner in zip(sizes, owners) if owner == m) for m in range(members))


def test_no_share_is_much_above_what_the_best_division_allows():
    generator = random.Random(0)
    cases = [([3, 3, 2, 2, 2], 2), ([5, 5, 4, 4, 3, 3, 3], 3)]
    cases += [([generator.randint(1, 40) for _ in range(6)], generator.randint(2, 3)) for _ in range(100)]
    for sizes, members in cases:
        divisions = itertools.product(range(members), repeat=len(sizes))
        best = min(heaviest(sizes, owners, members) for owners in divisions)
        allowed = max(1.15 * sum(sizes) / members, best)
        assert heaviest(sizes, divide(sizes, [0] * members), members) <= allowed, (sizes, members)


def test_newcomers_go_to_those_who_have_least():
    assert divide([4, 1, 0], [9, 0, 3]) == [1, 2, 1]
