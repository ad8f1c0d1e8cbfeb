_target_: kvlab.interventions.source.steering.AnswerSteering
strengths: [1, 0.5, 2, 4]  # in units of the mean difference; the first is the headline
layers: null
fit_size: 48  # the most training facts to fit the direction on
limit: null
