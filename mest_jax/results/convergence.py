"""What `Result.convergence` returns."""

from mest_jax.inference.diagnostics.convergence import Constants
from mest_jax.report.numbers import figure
from mest_jax.report.summary import Printable, Summary, summary

_MEANINGS = {
    "lambda_min": "least eigenvalue of the Hessian",
    "lambda_max": "greatest eigenvalue",
    "phi3_at_estimate": "norm of the third derivatives",
    "phi3": "the Hessian's Lipschitz constant within zeta1",
    "h_max": "greatest norm of the Hessian within zeta1",
    "zeta1": "radius of strong convexity",
    "zeta0": "radius within which the bounds hold",
    "gamma0": "largest step for which they hold",
}


class Convergence(Printable, Constants):
    """The constants of `Result.convergence`, which print as a table."""

    def summary(self) -> Summary:
        table = [["", "Value", "Found", "Meaning"]]
        for name, is_exact in self.exact.items():
            found = "exactly" if is_exact else "by search"
            table.append([name, figure(getattr(self, name)), found, _MEANINGS[name]])
        side = "within" if self.start_distance <= self.zeta0 else "outside"
        facts = {"Start": f"{self.start_distance:.4g} from the estimate, {side} zeta0"}
        notes = ["A search can miss a supremum, so those figures are estimates, not proofs."]
        if self.gamma0 > 0:
            notes.insert(
                0,
                f"From a distance of {self._distance(None):.4g} to 1e-08, gradient descent with "
                f"step {self.default_step:.4g} (rho = {self.rho():.6g}) needs at most "
                f"{self.steps():,} steps, and about {self.expected_steps():,} at its limiting "
                f"rate. Newton's method needs at most {self.newton_steps()}.",
            )
        if self.has_switches:
            notes.append(
                "The function switches between formulas, so its Hessian may jump. phi3 then bounds "
                "only the Hessian's change from the estimate, and Newton's bound is a rough guide."
            )
        if not self.is_objective:
            notes.append("The objective is half the squared norm of the mean equations.")
        return summary("Convergence constants", facts, table, notes, numeric=False)
