"""Figures beside their targets."""


class Report:
    status = 0  # the exit status: 1 once a target is missed

    def at_most(self, what, figure, target):
        met = figure <= target
        self.status |= not met
        print(f"{figure:8.2f}  {'within' if met else 'MISSES'} {target:<5g} {what}", flush=True)
