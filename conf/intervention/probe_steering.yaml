_target_: kvlab.interventions.attention.steering.ProbeSteering
window: null  # 160, or 256 for complexity
closure: window_sink
strengths: [1, 4]  # in units of the difference between successes and failures
permutations: 200
batch_tokens: 32768
limit: null
