"""`make chaos`: faults, overload and long runs on loopback."""

from dataclasses import dataclass


@dataclass
class Finding:
    measure: str
    figure: str
    target: str = "-"
    met: bool | None = None

    def __str__(self):
        met = {True: "yes", False: "**no**", None: "-"}[self.met]
        return f"| {self.measure} | {self.figure} | {self.target} | {met} |"
