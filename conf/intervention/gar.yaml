_target_: kvlab.interventions.attention.gar.Gar
goal: null  # some text of every transcript; null is its field `goal`, or its system message
window: 4096  # its closing turn is reported
closure: none  # or measure under window, window_sink or goal
threshold: 0.1
limit: null
