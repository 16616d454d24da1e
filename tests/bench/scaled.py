"""A plugin attack whose strength is an expression, so that a result shows which value of it was used."""

STRONG = """
@dataclass(frozen=True)
class Scaled(PGD):
    def perturb(self, view, x, y, ball, rng):
        {before}
        return torch.lerp(x, super().perturb(view, x, y, ball, rng), {share} * 1.0)
"""


def scaled(share, before="pass"):
    return STRONG.format(share=share, before=before)


def is_idle(rows):
    return rows.loc["Scaled", "robust_acc"] == rows.loc["Scaled", "clean_acc"]
