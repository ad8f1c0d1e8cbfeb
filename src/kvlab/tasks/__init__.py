"""Generators and file readers, as LightningDataModules."""
