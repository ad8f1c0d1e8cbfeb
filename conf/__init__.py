"""The Hydra configuration, installed as `kvlab.conf`."""
