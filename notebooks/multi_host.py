"""One posterior from rows on several hosts. No row leaves its host.

Run it once on each host, with that host's rank. The coordinator is an address of host 0:

    python notebooks/multi_host.py --coordinator 127.0.0.1:9911 --hosts 2 --rank 0 &
    python notebooks/multi_host.py --coordinator 127.0.0.1:9911 --hosts 2 --rank 1
"""

import argparse

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

import prmljax as pj

GROUPS = 20


def read(rank, day, rows):
    """Stands for reading one of this host's files."""
    rng = np.random.default_rng([rank, day])
    groups = rng.integers(GROUPS, size=rows, dtype=np.int32)
    return {"x": rng.normal(1000 + groups, 1 + rank).astype(np.float32), "groups": groups}


def history(rank):
    """The hosts may hold any numbers of rows."""
    return (read(rank, day, 1000 + 7 * day) for day in range(1, 4 + rank))


def today(rank):
    """To be parts of one array, the hosts' rows must be equal in number."""
    return read(rank, 0, 4096)


def joined(tree, mesh, axes):
    """Global arrays, whose axis 0 runs over the arrays that each host passes."""
    sharding = NamedSharding(mesh, P(axes))
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), tree)


def fit(rank, mesh):
    empty = pj.NormalModel.noninformative().broadcast_to(GROUPS)

    # Each host streams its own history, and then the statistics are pooled.
    own = pj.stream(empty, history(rank), progress=rank == 0)
    models = joined(jax.tree.map(lambda x: np.asarray(x)[None], own), mesh, "host")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("host"), out_specs=P())
    def pooled(models):
        return empty.merge(models[0].all_reduce("host"))

    # Rows that fit in memory can be one array over all the devices, and need only `update`.
    return pooled(models).update(**joined(today(rank), mesh, ("host", "device")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--coordinator", required=True, help="ADDRESS:PORT, on host 0")
    parser.add_argument("--hosts", type=int, required=True)
    parser.add_argument("--rank", type=int, required=True, help="from 0")
    parser.add_argument("--save", help="a file for host 0 to save the model in")
    args = parser.parse_args()

    jax.distributed.initialize(
        args.coordinator,
        args.hosts,
        args.rank,
        coordinator_bind_address=args.coordinator,
        cluster_detection_method="deactivate",
    )
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    mesh = Mesh(np.reshape(devices, (args.hosts, -1)), ("host", "device"))
    model = fit(args.rank, mesh)
    means = np.asarray(model.posterior().loc)  # every host must make every call on global arrays
    print(f"host {args.rank}: {np.asarray(model.count).sum():.0f} rows, means {means[:3]} ...")
    if args.save and args.rank == 0:
        pj.save(args.save, model)
