kind: int8
