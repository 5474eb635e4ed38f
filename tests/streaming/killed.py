"""A stream whose process is killed: `python -m tests.streaming.killed PATH reading|writing`."""

import io
import os
import signal
import sys

import numpy as np

import prmljax as pj

GROUPS, EVERY = 5, 3


def chunks(count=14):
    for number in range(count):
        rng = np.random.default_rng(number)
        ids = rng.integers(GROUPS, size=rng.integers(100, 300))
        x = (1000 + ids + rng.normal(size=len(ids))).astype(np.float32)
        yield {"x": x, "groups": ids, "num_groups": GROUPS}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def dying_in_chunk_5():
    yield from chunks(5)
    die()


def dying_in_the_checkpoint_of_9_chunks():
    def write_half(file, **arrays):
        savez(whole := io.BytesIO(), **arrays)
        file.write(whole.getvalue()[: whole.tell() // 2])
        file.flush()
        die()

    savez = np.savez
    for number, chunk in enumerate(chunks()):
        np.savez = write_half if number == 8 else savez
        yield chunk


if __name__ == "__main__":
    source = {"reading": dying_in_chunk_5, "writing": dying_in_the_checkpoint_of_9_chunks}
    model = pj.NormalModel.noninformative()
    pj.stream(model, source[sys.argv[2]](), checkpoint=sys.argv[1], every=EVERY, progress=False)
