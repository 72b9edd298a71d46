"""One-to-one matchings of candidate pairs.

Which events a maximum matching leaves over decides how many substitutions there are. SciPy's matching leaves
others than sed_eval's does, so contested pairs go through Hopcroft and Karp's method in sed_eval's order.
"""

from collections.abc import Callable

import numpy as np

Options = dict[int, list[int]]  # for each chooser, what it may take, in order of preference
Owners = dict[int, int]  # the chooser of each thing taken


def match(
    chooser: np.ndarray, choice: np.ndarray, settle: Callable[[Options], Owners]
) -> tuple[np.ndarray, np.ndarray]:
    """The pairs that are kept. Most have no rival; `settle` decides among the rest, in the order given."""
    alone = (np.bincount(chooser)[chooser] == 1) & (np.bincount(choice)[choice] == 1)
    options: Options = {}
    for one, other in zip(chooser[~alone].tolist(), choice[~alone].tolist(), strict=True):
        options.setdefault(one, []).append(other)
    taken, takers = np.array(list(settle(options).items()), np.int64).reshape(-1, 2).T
    return np.concatenate([chooser[alone], takers]), np.concatenate([choice[alone], taken])


def first_come(options: Options) -> Owners:
    owners: Owners = {}
    for chooser, choices in options.items():
        for choice in choices:
            if owners.setdefault(choice, chooser) == chooser:
                break
    return owners


def most_pairs(options: Options) -> Owners:
    owners = first_come(options)
    while True:
        free, wanted_by, holds = _shortest_swaps(options, owners)
        if not free:
            return owners
        for choice in free:
            owners.update(_swaps_ending_at(choice, wanted_by, holds))


def _shortest_swaps(options: Options, owners: Owners) -> tuple[list[int], Options, dict[int, int | None]]:
    """Searches breadth first from the choosers that have nothing, until it reaches free choices.

    Returns those, who wants each choice on the way, and what each chooser on the way holds now.
    """
    served = set(owners.values())
    holds: dict[int, int | None] = {chooser: None for chooser in options if chooser not in served}
    wanted_by: Options = {}
    frontier = list(holds)
    while frontier:
        reached: Options = {}
        for chooser in frontier:
            for choice in options[chooser]:
                if choice not in wanted_by:
                    reached.setdefault(choice, []).append(chooser)
        wanted_by |= reached
        if free := [choice for choice in reached if choice not in owners]:
            return free, wanted_by, holds
        frontier = [owners[choice] for choice in reached]
        holds.update(zip(frontier, reached, strict=True))
    return [], wanted_by, holds


def _swaps_ending_at(free: int, wanted_by: Options, holds: dict[int, int | None]) -> Owners:
    """New owners along one chain back to a chooser that has nothing. Choosers that it tries are used up."""
    chain = [free]
    swaps: Owners = {}
    while chain:
        chooser = next((chooser for chooser in wanted_by[chain[-1]] if chooser in holds), None)
        if chooser is None:
            swaps.pop(chain.pop(), None)
            continue
        swaps[chain[-1]] = chooser
        if (held := holds.pop(chooser)) is None:
            break
        chain.append(held)
    return swaps
