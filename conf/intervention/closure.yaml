_target_: kvlab.interventions.attention.closure.Closure
window: null  # 160, or 256 for complexity
closures: [none, window, window_sink, goal, other_span]
sweep: []  # further windows, each keeping the sink
threshold: 0.1  # GAR has crossed once it is under this share of the first turn's
permutations: 200  # of the probe's labels
judge: null  # a model that also labels the replies of persona and policy
batch_tokens: 32768  # a batch of conversations holds at most about this many
limit: null
