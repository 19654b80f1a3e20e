"""Times the ops beside the stock ones under TensorFlow's XLA and under `torch.compile`."""

import sys

from benchmarks import machine, options, timing
from benchmarks.cases import PASSES, Case
from benchmarks.results import OURS, Result, Table

STOCK = "stock"
_SHAPE = (16, 56, 56, 64)
_WINDOWS = (
    Case("max 2/2", "max", _SHAPE, 2),
    Case("max 3/2", "max", _SHAPE, 3, 2, "same"),
    Case("average 2/2", "average", _SHAPE, 2),
    Case("average 3/1", "average", _SHAPE, 3, 1, "same"),
)
_FRAMEWORKS = {"xla": "tensorflow", "inductor": "torch"}
CASES = {
    case._replace(label=f"{compiler} {case.label}"): compiler
    for compiler in _FRAMEWORKS
    for case in _WINDOWS
}


def _contest(case, compiler, rounds):
    import torch  # these take seconds, which the parent need not spend

    from benchmarks import contest, contestants

    def compiled(pool):
        if compiler == "xla":
            return contestants.on_tensorflow(pool, jit_compile=True)
        return contestants.on_torch(torch.compile(pool, dynamic=False), "cpu")

    torch.compiler.reset()  # the cases share code, which torch recompiles only a few times
    entries = {
        OURS: compiled(contestants.our_function(case, "cpu")),
        STOCK: compiled(contestants.PEERS[_FRAMEWORKS[compiler]](case, "cpu").pool),
    }
    x, dy = contest.inputs(case, "cpu")
    for step in PASSES:
        runs = {name: contest.passes(entry, case, x, dy)[step] for name, entry in entries.items()}
        contest.check(case, STOCK, *(contest.warm_up(entries[name], runs[name]) for name in runs))
        yield Result(case.name, step, timing.interleave(runs, rounds))


def main():
    parser = options.parser("benchmarks.compilers", __doc__)
    machine.add_allocator_option(parser)
    given = parser.parse_args()
    chosen = options.chosen(CASES, given.only)
    if not machine.is_child():
        return machine.run_child("benchmarks.compilers", given.allocator, sys.argv[1:])
    table = Table([STOCK])
    for case in chosen:
        for result in _contest(case, CASES[case], given.rounds):
            table.add(result)
    for compiler in _FRAMEWORKS:
        names = {case.name for case in chosen if CASES[case] == compiler}
        for step in PASSES:
            table.summarise(f"{compiler} cases", step, names)
    path = given.out / f"compilers-{given.allocator}.csv"
    table.write(path, machine.conditions(allocator=given.allocator))


if __name__ == "__main__":
    sys.exit(main())
