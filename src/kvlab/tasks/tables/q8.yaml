# The quaternion group Q8. The cells A to D are the bits xy = 00, 01, 10, 11, and p is the phase.
# With old values on the right, a: x ^= 1, p ^= x ^ y. b: y ^= 1, p ^= y.
A|0: {a: C|0, b: B|0}
A|1: {a: C|1, b: B|1}
B|0: {a: D|1, b: A|1}
B|1: {a: D|0, b: A|0}
C|0: {a: A|1, b: D|0}
C|1: {a: A|0, b: D|1}
D|0: {a: B|0, b: C|1}
D|1: {a: B|1, b: C|0}
