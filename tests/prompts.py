"""Prompts of unequal lengths. Each donor has the same operation, at another position."""

OP = "Swap Box A and Box B.\n"
MINE = [
    {"state": "Box A contains the key.\nBox B contains the hat.\n", "op": OP, "note": "the end\n"},
    {"state": "Box A contains the cup.\n", "op": OP, "note": "now\n"},
    {"state": "Box A contains the key.\nBox C contains the map and the pen.\n", "op": OP, "note": "Box C\n"},
]
DONORS = [
    {"state": "Box A contains the pen.\nBox B contains the map.\n", "op": OP},
    {"state": "Box B contains the ball and the coin.\n", "op": OP},
    {"state": "Box A.\n", "op": OP},
]
TEXT = "Box A now contains the"
