kind: nf4
