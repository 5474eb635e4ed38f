"""A progress bar for a compiled loop."""

import jax
from jax import Array, lax


class Progress:
    """Calls back to the host about a hundred times, and at the last step."""

    def __init__(self, total: int) -> None:
        self.total, self.bar = total, None

    def _show(self, step: Array, last: Array) -> None:
        from tqdm import tqdm

        bar = tqdm(total=self.total, unit="step") if self.bar is None else self.bar
        bar.update(int(step) - bar.n)
        self.bar = bar
        if last:
            bar.close()
            self.bar = None

    def report(self, step: Array, last: Array) -> None:
        due = last | (step % max(1, self.total // 100) == 0)
        lax.cond(due, lambda: jax.debug.callback(self._show, step, last), lambda: None)
