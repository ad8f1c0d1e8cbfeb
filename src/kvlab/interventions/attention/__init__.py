"""When does a model stop attending to its instructions, and what survives?"""
