"""How well a tokenizer reconstructs patches, and how evenly it uses its codes."""

from dataclasses import dataclass

from dualcast.grammar import TOKEN_TYPES


@dataclass(frozen=True)
class TokenizerReport:
    """Each tuple has one value per token type: S, L0, L1, L2."""

    patches: int
    error: tuple[float, ...]
    """Mean squared error: of the standardised return for S; of the shape decoded from levels up to each L."""
    active: tuple[float, ...]
    """Share of the codes that are used."""
    peak_load: tuple[float, ...]
    """Use of the commonest code, over the uniform share."""

    @property
    def shape_error(self) -> float:
        return self.error[-1]

    def __str__(self) -> str:
        rows = zip(TOKEN_TYPES, self.error, self.active, self.peak_load, strict=True)
        lines = [f"{name:<6}{error:8.4f}{active:9.1%}{peak:11.2f}" for name, error, active, peak in rows]
        return "\n".join([f"token    error   active  peak load   ({self.patches:,} patches)", *lines])
