"""Tests of a scratchpad: is the state written, is it represented, and is it used?"""
