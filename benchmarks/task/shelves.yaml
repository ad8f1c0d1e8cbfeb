_target_: rig.Shelves
count: 4
lines: 6
