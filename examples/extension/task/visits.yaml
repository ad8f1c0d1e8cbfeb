_target_: visits.Visits
size: 32
