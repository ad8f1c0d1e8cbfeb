"""Training regimes, as LightningModules."""
