# No intervention.
