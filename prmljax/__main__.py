"""Check −∇ln g(η) = E[u(x)] and ∇²A = cov[u] for every exponential family on this device."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

import prmljax as pj
from prmljax.core.registry import all_registered


def _families() -> list[pj.ExponentialFamily]:
    examples = [(cls, cls._example) for cls in all_registered() if hasattr(cls, "_example")]
    return [cls(**given) if isinstance(given, dict) else cls(*given) for cls, given in examples]


def _draws(d: pj.ExponentialFamily) -> object:
    """100,000 draws, in small batches, whose samplers compile sooner."""
    batches = [d.sample(jax.random.key(seed), (1000,)) for seed in range(100)]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


def _main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m prmljax", description=__doc__)
    parser.add_argument("--x64", action="store_true", help="check float64 instead of float32")
    x64 = parser.parse_args(argv).x64

    def check(d: pj.ExponentialFamily) -> pj.IdentityReport:
        with jax.enable_x64(x64):
            return jax.device_get(pj.check_gradient_identity(d, samples=_draws(d)))

    device, dtype = jax.devices()[0], "float64" if x64 else "float32"
    print(f"{device.device_kind} ({device.platform}), jax {jax.__version__}, {dtype}")
    print("Each figure is the distance from the autodiff of A(η), as a share of its tolerance.\n")
    with jax.enable_x64(x64):
        families = _families()
    width = max(len(type(d).__name__) for d in families)
    print(f"{'':{width}}{'E[u]':>18}{'cov[u]':>20}")
    print(f"{'family':{width}}" + f"{'formula':>10}{'draws':>10}" * 2)
    failed = []
    with ThreadPoolExecutor(4) as pool:  # nearly all the time goes to compiling
        for report in pool.map(check, families):
            order = (f"{m}, {r}" for m in ("mean", "covariance") for r in ("closed form", "draws"))
            figures = "".join(f"{float(report.misses[name]):10.3f}" for name in order)
            verdict = "ok" if report.ok else "FAILED"
            print(f"{report.family:{width}}{figures}  {verdict}", flush=True)
            failed += [] if report.ok else [report]
    for report in failed:
        print(f"\n{report}")
    print(f"\n{len(families) - len(failed)} of {len(families)} families pass")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(_main())
