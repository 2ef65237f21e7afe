"""The fastest schedule within a limit, by the integer program of Checkmate (Jain et al., 2020).

Stage `t` ends with the first run of step `t`. Before that it may run any earlier steps again, once
each and in their order. Memory is counted as the planner counts it, with no gaps between values.
"""

from collections import defaultdict

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array


class Program:
    def __init__(self):
        self.numbers, self.rows = defaultdict(lambda: len(self.numbers)), []

    def at_most(self, limit, *terms):
        """Each term is a factor and a variable's name."""
        self.rows.append((limit, [(factor, self.numbers[name]) for factor, name in terms]))

    def implies(self, cause, *effects):
        self.at_most(0, (1, cause), *((-1, effect) for effect in effects))

    def minimum(self, prices, whole_kinds):
        cells = [(f, row, n) for row, (_, terms) in enumerate(self.rows) for f, n in terms]
        factors, *places = zip(*cells, strict=True)
        found = milp(
            [prices.get(name, 0) for name in self.numbers],
            constraints=LinearConstraint(
                coo_array((factors, places)), ub=[r[0] for r in self.rows]
            ),
            integrality=[name[0] in whole_kinds for name in self.numbers],
            bounds=Bounds(0, 1),
        )
        assert found.status in (0, 2), found.message
        return np.inf if found.status else found.fun


def least_nanoseconds(problem, limit_bytes):
    """Infinite if nothing fits."""
    steps, program, prices = problem.with_consumers(problem.base_order), Program(), {}
    made_at = {value: k for k, op in enumerate(steps) for value in problem.makes[op]}
    base = problem.time_of(problem.base_order)
    for t in range(len(steps)):
        runs = [k for k in range(t + 1) if k == t or problem.repeatable[steps[k]]]
        program.at_most(-1, (-1, ("run", t, t)))
        prices |= {("run", t, k): problem.nanoseconds[steps[k]] / base for k in runs}

        for value in (value for value, k in made_at.items() if k <= t):
            # ("later", t, k, value): it is in memory after step k of this stage.
            since = made_at[value]
            held = [("held", t, value)] * (since < t)
            sources = [*held, *[("run", t, since)] * (since in runs)]
            program.implies(("held", t + 1, value), *sources)
            program.implies(("held", t + 1, value), ("later", t, t, value))
            for k, before in zip(runs, [None, *runs], strict=False):
                if k <= since and before is not None and held:
                    program.implies(*held, ("later", t, before, value))
                if k > since and before is not None:
                    program.implies(("later", t, k, value), ("later", t, before, value))
                if value in problem.reads[steps[k]]:
                    program.implies(("run", t, k), *sources)
                    program.implies(("run", t, k), ("during", t, k, value))
                    if before is not None:
                        program.implies(("run", t, k), ("later", t, before, value))
                if k == since:
                    program.implies(("run", t, k), ("during", t, k, value))
                program.implies(("later", t, k, value), ("during", t, k, value))

        for k in runs:
            op, share = steps[k], 1 / limit_bytes
            terms = [
                (problem.size[value] * share, ("during", t, k, value))
                for value, since in made_at.items()
                if since <= t
            ]
            for new in {new for _, new in problem.shares[op]}:
                olds = [("later", t, k, old) for old, heir in problem.shares[op] if heir == new]
                saving = ("shared", t, k, new)
                program.implies(saving, ("run", t, k))
                program.at_most(len(olds), (1, saving), *((1, old) for old in olds))
                terms.append((-problem.size[new] * share, saving))
            program.at_most(1, *terms)
    return program.minimum(prices, ("run", "held")) * base
