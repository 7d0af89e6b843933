"""A long run of the fuzzer: python -m tests.fuzz COUNT SEED.

Each batch has its own process, since TensorFlow can crash.
"""

import argparse
import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BATCH = 250


def run_batch(count, seed, shrink, is_stateful, is_spread, is_networks, record):
    from tests.conftest import pytest_collection_finish
    from tests.fuzz.judging import Tally, judge
    from tests.fuzz.networks import judge_network
    from tests.fuzz.programs import PROGRAMS, STATEFUL_PROGRAMS, for_programs
    from tests.fuzz.spreading import judge_spread, judge_spread_stateful
    from tests.fuzz.stateful import judge_stateful

    if is_networks:
        judge_one = judge_network
    elif is_spread:
        judge_one = judge_spread_stateful if is_stateful else judge_spread
    else:
        judge_one = judge_stateful if is_stateful else judge
    pytest_collection_finish()  # It spares the garbage collector what has been imported.
    tally, faults = Tally(), []

    def check(program):
        record.write_bytes(
            pickle.dumps(
                (tally.outcomes, tally.ops, [*faults, f"TensorFlow crashed on\n{program}"])
            )
        )
        try:
            judge_one(program, tally)
        except Exception as error:
            if shrink:
                raise
            faults.append(f"{''.join(traceback.format_exception_only(error))}{program}")

    try:
        if is_networks:
            for number in range(seed, seed + count):
                check(number)
        else:
            programs = STATEFUL_PROGRAMS if is_stateful else PROGRAMS
            for_programs(count, seed, check, programs=programs)
    except Exception:
        faults.append(traceback.format_exc())
    record.write_bytes(pickle.dumps((tally.outcomes, tally.ops, faults)))


def in_a_process(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "record")
        process = multiprocessing.get_context("spawn").Process(
            target=run_batch, args=(*arguments, record)
        )
        process.start()
        process.join()
        return pickle.loads(record.read_bytes())


def main():
    from dtx.rules import RULES

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("seed", type=int)
    parser.add_argument(
        "--shrink", action="store_true", help="End a batch at its first fault, and make that small."
    )
    parser.add_argument(
        "--stateful", action="store_true", help="Draw TF1 programs whose state outlasts a call."
    )
    parser.add_argument(
        "--spread", action="store_true", help="Test how validation lays an original over workers."
    )
    parser.add_argument(
        "--networks", action="store_true", help="Draw deep convolutional networks, with tiles."
    )
    given = parser.parse_args()
    options = (given.shrink, given.stateful, given.spread, given.networks)
    batches = [
        (min(BATCH, given.count - at), given.seed * 10**6 + at, *options)
        for at in range(0, given.count, BATCH)
    ]
    outcomes, ops, faults = Counter(), set(), 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for counted, reached, found in pool.map(lambda batch: in_a_process(*batch), batches):
            outcomes, ops, faults = outcomes + counted, ops | reached, faults + len(found)
            print(*(f"{fault}\n\n" for fault in found), sep="", end="", flush=True)
    print(
        *(f"{count:7,} {outcome}" for outcome, count in outcomes.most_common()),
        f"{faults:7,} faults",
        sep="\n",
    )
    if not (given.stateful or given.spread or given.networks):
        print(
            f"{len(ops & RULES.keys())} of {len(RULES)} rules reached. Not:",
            *sorted(RULES.keys() - ops),
        )
    sys.exit(bool(faults))


if __name__ == "__main__":
    from tests.fuzz.__main__ import (
        main as importable,  # A spawned process must be able to import its function.
    )

    importable()
