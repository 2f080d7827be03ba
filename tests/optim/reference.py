import torch


class PlainLamb(torch.optim.Optimizer):
    """LAMB as the formulas give it, with full-precision moments."""

    def __init__(self, params, lr, betas, eps=1e-6, weight_decay=0.0, clamp_value=1e4, max_grad_norm=float("inf")):
        super().__init__(params, {"lr": lr})
        self.constants = *betas, eps, weight_decay, clamp_value, max_grad_norm

    @torch.no_grad()
    def step(self):
        beta1, beta2, eps, decay, clamp, max_norm = self.constants
        (group,) = self.param_groups
        clip = min(1, max_norm / torch.cat([w.grad.flatten() for w in group["params"]]).double().norm())
        for w in group["params"]:
            m, v = self.state[w].get("moments", (0, 0))
            m = beta1 * m + (1 - beta1) * w.grad * clip
            v = beta2 * v + (1 - beta2) * (w.grad * clip) ** 2
            self.state[w]["moments"] = m, v
            u = m / (v.sqrt() + eps) + (decay * w if w.ndim >= 2 else 0)
            w -= group["lr"] * (w.norm().clamp(max=clamp) / u.norm() if w.norm() and u.norm() else 1) * u
