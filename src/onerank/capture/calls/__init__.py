"""Functions within a step, and the points at which a step is cut into several."""
