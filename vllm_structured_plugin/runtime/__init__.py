"""Where each request stands in its constraint, and the fill of a step's masks."""
