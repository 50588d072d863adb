"""Values for any sampling option, from its declaration."""

import numpy as np


def unusual(option):
    """A value in range that is no mode's default."""
    if option.choices:
        return option.choices[-1]
    usual = {np.float32(value) for value in option.defaults.values()}
    values = (option.kind(option.least + step) for step in range(4))
    return next(value for value in values if np.float32(value) not in usual)
